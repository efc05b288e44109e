"""A float ONNX file in the int8 forms that ONNX Runtime's quantizer makes, for the peers to run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

FORMS = ("dynamic", "static")


def quantized(
    path: Path, form: str, samples: Sequence[Mapping[str, np.ndarray]], whole: bool
) -> Path:
    """Weights have scales by channel if they can. The static form is calibrated on the samples.

    If `whole`, it has every operator on integers, as suits a convolutional network. A transformer
    would lose its accuracy so, and has only the inputs of its products with weights quantized.
    """
    if (result := path.with_stem(f"{path.stem}-{form}")).exists():
        return result
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        rest = iter(samples)

        def get_next(self) -> Mapping[str, np.ndarray] | None:
            return next(self.rest, None)

    partial, layers = path.with_stem(f"{result.stem}-partial"), ["MatMul", "Gemm", "Conv"]
    if form == "dynamic":  # Its ConvInteger is slower than a convolution of floats.
        q.quantize_dynamic(path, partial, ["MatMul", "Gemm"], per_channel=True)
    else:
        import onnx

        model = onnx.load(path)
        # Raising an older opset would break up its softmax, and with that the fused attention.
        graph, by_channel = model.graph, model.opset_import[0].version >= 13
        weights = {each.name for each in graph.initializer}
        chosen = [n.name for n in graph.node if n.op_type in layers and n.input[1] in weights]
        only = {"nodes_to_quantize": chosen, "op_types_to_quantize": layers}
        only["extra_options"] = {
            "OpTypesToExcludeOutputQuantization": layers,
            "QuantizeBias": False,
        }
        how = {"per_channel": by_channel, "activation_type": q.QuantType.QUInt8} | (
            {} if whole else only
        )
        q.quantize_static(model, partial, Reader(), **how)
    return partial.rename(result)
