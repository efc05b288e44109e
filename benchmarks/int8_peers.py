"""A float ONNX file in the int8 form that each peer's own tools make of it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

Samples = Sequence[Mapping[str, np.ndarray]]


def for_onnx_runtime(path: Path, samples: Samples, is_transformer: bool) -> Path:
    """As its manual advises: a transformer has its layers fused and is then quantized dynamically,
    and a convolutional network is calibrated on the samples. Weights have scales by channel."""

    def dynamic(result: Path) -> None:
        from onnx import TensorProto
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(str(path), opt_level=0).save_model_to_file(str(result))
        layers = ["MatMul", "Gemm", "Attention"]  # Its ConvInteger is slower than f32.
        options = {"DefaultTensorType": TensorProto.FLOAT}
        quantize_dynamic(result, result, layers, per_channel=True, extra_options=options)

    def static(result: Path) -> None:
        from onnxruntime import quantization as q

        class Reader(q.CalibrationDataReader):
            rest = iter(samples)

            def get_next(self) -> Mapping[str, np.ndarray] | None:
                return next(self.rest, None)

        unsigned = q.QuantType.QUInt8
        q.quantize_static(path, result, Reader(), per_channel=True, activation_type=unsigned)

    return (
        _made(path, "fused.onnx", dynamic) if is_transformer else _made(path, "static.onnx", static)
    )


def for_openvino(path: Path, samples: Samples, is_transformer: bool) -> Path:
    """By NNCF, calibrated on the samples. Correcting biases would not change its speed."""

    def static(result: Path) -> None:
        import nncf
        import openvino

        model = nncf.quantize(
            openvino.Core().read_model(path),
            nncf.Dataset([dict(each) for each in samples]),
            subset_size=len(samples),
            model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
            advanced_parameters=nncf.AdvancedQuantizationParameters(disable_bias_correction=True),
        )
        openvino.save_model(model, result, compress_to_fp16=False)

    return _made(path, "nncf.xml", static)


def _made(path: Path, ending: str, make: Callable[[Path], None]) -> Path:
    if not (result := path.with_name(f"{path.stem}-{ending}")).exists():
        with TemporaryDirectory(dir=path.parent) as folder:
            make(Path(folder, result.name))
            for file in sorted(Path(folder).iterdir()):
                file.rename(path.with_name(file.name))
    return result
