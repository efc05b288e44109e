"""Whole pretrained models against ONNX Runtime and OpenVINO, over varied requests.

    python benchmarks/whole_models.py --prepare       # download, export, build and check
    python benchmarks/whole_models.py minilm resnet   # time some, or all

It needs `onnx`, `onnxruntime` and `openvino`, and to prepare, `torch` and `transformers`. All sides
read the same ONNX file, unless `--importer pt2` gives ours the exported program. Each side runs a
whole round of requests alone, and then rests until its threads have stopped spinning.

With `--quantize int8`, each side quantizes the float file with its own tools, for which OpenVINO
needs `nncf`. With `--quantize peer`, we read ONNX Runtime's quantized file instead. Each side's
error is then its distance from the float model's output, relative to the norm of that.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from int8_peers import for_onnx_runtime, for_openvino

import tilewright as tw

Request = Mapping[str, np.ndarray]
Run = Callable[[Request], np.ndarray]

REST_SECONDS = 0.25
TOLERANCE = 2e-4
"""Of the greatest difference from ONNX Runtime's output, relative to its greatest value."""


def texts(rng: np.random.Generator, batch: int, length: int) -> Request:
    """The first is the longest, and the others are padded."""
    lengths = np.append(length, rng.integers(length // 2, length, batch - 1, endpoint=True))
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    ids = rng.integers(1000, 30000, (batch, length)) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def images(rng: np.random.Generator, batch: int) -> Request:
    return {"pixel_values": rng.standard_normal((batch, 3, 224, 224), np.float32)}


def sounds(rng: np.random.Generator, batch: int) -> Request:
    return {"input_features": rng.standard_normal((batch, 80, 3000), np.float32) / 2}


@dataclass(frozen=True)
class Case:
    """Each of the `shapes` has a value for each of the `sizes`. The hub may have an ONNX `file`."""

    source: str
    kind: str
    request: Callable[..., Request]
    sizes: Mapping[str, tuple[int, int]]
    shapes: tuple[tuple[int, ...], ...]
    file: tuple[str, str] | None = None


TEXT = {"batch": (1, 16), "length": (1, 512)}
LENGTHS = ((1, 9), (1, 24), (1, 61), (1, 130), (1, 384), (4, 45), (16, 27))
BATCH = {"batch": (1, 8)}
CASES = {
    "minilm": Case(
        *("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", texts, TEXT),
        (*LENGTHS, (1, 512), (8, 200)),
        ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    ),
    "bert": Case("google-bert/bert-base-uncased", "AutoModel", texts, TEXT, LENGTHS),
    "resnet": Case(
        "microsoft/resnet-50", "AutoModelForImageClassification", images, BATCH, ((1,), (2,), (5,))
    ),
    "vit": Case(
        *("google/vit-base-patch16-224", "AutoModelForImageClassification", images, BATCH),
        ((1,), (3,)),
    ),
    "whisper": Case("openai/whisper-tiny", "AutoModel", sounds, BATCH, ((1,), (2,))),
}


def requests_of(case: Case) -> list[Request]:
    rng = np.random.default_rng(0)
    return [case.request(rng, *shape) for shape in case.shapes]


def file_of(name: str, importer: str, folder: Path) -> Path:
    case, path = CASES[name], folder / f"{name}.{importer}"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_stem(f"{name}-partial")
        if case.file and importer == "onnx":
            from huggingface_hub import hf_hub_download

            partial.symlink_to(hf_hub_download(*case.file))
        else:
            export(case, partial)
        partial.rename(path)
    return path


def export(case: Case, path: Path) -> None:
    import torch
    import transformers

    whole = getattr(transformers, case.kind).from_pretrained(case.source, dtype=torch.float32)
    example = case.request(np.random.default_rng(0), *(2, 16)[: len(case.sizes)])

    class First(torch.nn.Module):
        """The model's first output alone."""

        def __init__(self) -> None:
            super().__init__()
            self.model = whole.encoder if case.request is sounds else whole

        def forward(self, *tensors: torch.Tensor, **named: torch.Tensor) -> Any:
            return self.model(**dict(zip(example, tensors, strict=False)), **named)[0]

    tensors = {name: torch.from_numpy(array) for name, array in example.items()}
    if path.suffix == ".onnx":
        axes = {name: dict(enumerate(case.sizes)) for name in tensors}
        options = {"input_names": list(tensors), "dynamic_axes": axes, "opset_version": 17}
        torch.onnx.export(First().eval(), (*tensors.values(),), path, dynamo=False, **options)
    else:
        dims = {
            i: torch.export.Dim(n, max=high) for i, (n, (_, high)) in enumerate(case.sizes.items())
        }
        shapes = dict.fromkeys(tensors, dims)
        program = torch.export.export(First().eval().model, (), tensors, dynamic_shapes=shapes)
        torch.export.save(program, path)


def ours(
    path: Path, case: Case, options: argparse.Namespace, samples: list[Request] | None = None
) -> Run:
    mode = None if options.quantize == "peer" else options.quantize
    model = tw.model(path, sizes=case.sizes, quantize=mode, calibration=samples if mode else None)
    compiled = tw.compile(model, options.db, threads=options.threads)
    return lambda request: next(iter(compiled(**request).values()))


def onnx_runtime(path: Path, threads: int) -> Run:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    return lambda request: session.run(None, request)[0]


def openvino(path: Path, threads: int) -> Run:
    from openvino import Core

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    settings |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_HYPER_THREADING": True}
    call = Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda request: call.infer(dict(request), share_inputs=True, share_outputs=True)[0]


def timed(sides: Mapping[str, Run], requests: list[Request], rounds: int) -> dict[str, np.ndarray]:
    """The median seconds of each request. Successive calls differ in shape, as a server's do."""
    seconds: dict[str, list[list[float]]] = {name: [] for name in sides}
    for turn in range(rounds):
        for name in [*sides][:: -1 if turn % 2 else 1]:
            time.sleep(REST_SECONDS)
            sides[name](requests[1])  # It wakes the threads.
            seconds[name].append([])
            for request in requests:
                start = time.perf_counter()
                sides[name](request)
                seconds[name][-1].append(time.perf_counter() - start)
    return {name: np.median(each, axis=0) for name, each in seconds.items()}


def float_sides(name: str, options: argparse.Namespace) -> dict[str, Run]:
    case, path = CASES[name], file_of(name, "onnx", options.folder)
    sides = {
        "tilewright": ours(file_of(name, options.importer, options.folder), case, options),
        "onnxruntime": onnx_runtime(path, options.threads),
    }
    pairs = ([run(request) for run in sides.values()] for request in requests_of(case))
    error = max(np.abs(a - b).max() / np.abs(b).max() for a, b in pairs)
    print(f"{name}: differs from ONNX Runtime by {error:.1e} of its greatest value", flush=True)
    if not error <= TOLERANCE:
        sys.exit(f"that is over {TOLERANCE}")
    return sides if options.prepare else sides | {"openvino": openvino(path, options.threads)}


def int8_sides(name: str, options: argparse.Namespace) -> dict[str, Run]:
    """Calibration is on requests like those that are timed, but not the same. We take them for
    a convolutional network, as both peers do."""
    case, path = CASES[name], file_of(name, "onnx", options.folder)
    rng, is_transformer = np.random.default_rng(1), name != "resnet"
    samples = [case.request(rng, *shape) for shape in case.shapes[:4]]
    theirs = for_onnx_runtime(path, samples, is_transformer)
    own = theirs if options.quantize == "peer" else file_of(name, options.importer, options.folder)
    sides = {
        "tilewright": ours(
            own, case, options, None if is_transformer or options.uncalibrated else samples
        ),
        "onnxruntime": onnx_runtime(theirs, options.threads),
        "openvino": openvino(for_openvino(path, samples, is_transformer), options.threads),
    }
    exact, errors = onnx_runtime(path, options.threads), dict.fromkeys(sides, 0.0)
    for request in requests_of(case):
        wanted = exact(request)
        for side, run in sides.items():
            distance = np.linalg.norm(run(request) - wanted) / np.linalg.norm(wanted)
            errors[side] += distance / len(case.shapes)
    print(f"{name}: mean error", *(f" {side} {e:.4f}" for side, e in errors.items()), flush=True)
    return sides


def measured(name: str, options: argparse.Namespace) -> float | None:
    """The geometric mean of the faster peer's time over ours."""
    case, requests = CASES[name], requests_of(CASES[name])
    sides = (int8_sides if options.quantize else float_sides)(name, options)
    if options.prepare:
        return None
    for request in requests:
        sides["openvino"](request)
    own, *peers = (seconds := timed(sides, requests, options.rounds)).values()
    ratios = np.min(peers, axis=0) / own
    for i, shape in enumerate(case.shapes):
        times = "  ".join(f"{side} {1e3 * each[i]:8.2f} ms" for side, each in seconds.items())
        print(f"  {'x'.join(map(str, shape)):>7}  {times}  {ratios[i]:.2f}x")
    print(f"  geometric mean {(mean := statistics.geometric_mean(ratios)):.2f}x", flush=True)
    return mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=[*CASES], help=", ".join(CASES))
    parser.add_argument("--importer", choices=("onnx", "pt2"), default="onnx")
    parser.add_argument("--prepare", action="store_true", help="build and check, but do not time")
    parser.add_argument("--folder", type=Path, default=Path("build/models"), help="for the files")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--db", help="a tuning database")
    parser.add_argument("--quantize", choices=("int8", "peer"))
    parser.add_argument("--uncalibrated", action="store_true", help="we take no samples")
    options = parser.parse_args()
    # By default, both peers report their use to their makers.
    os.environ["ORT_DISABLE_TELEMETRY"], sys.modules["openvino_telemetry"] = "1", None
    if means := [mean for name in options.models if (mean := measured(name, options))]:
        print(f"geometric mean {statistics.geometric_mean(means):.2f}x, least {min(means):.2f}x")


if __name__ == "__main__":
    main()
