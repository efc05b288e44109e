"""Whole models, tuned against untuned, end to end.

    python benchmarks/tuned_models.py                     # five minutes of tuning for each
    python benchmarks/tuned_models.py bert --time 0       # compare with what the database has

Each has one image, or one text of 128 tokens. Both sides are compiled models, which take turns,
call by call. It needs the packages that whole_models.py needs to prepare, and shares its files.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from whole_models import CASES, TOLERANCE, file_of

import tilewright as tw

SHAPES = {"resnet": (1,), "mobilenet": (1,), "bert": (1, 128)}


def mobilenet(path: Path) -> Path:
    """With random weights, scaled so that activations neither vanish nor grow."""
    if not path.exists():
        import torch
        import transformers

        torch.manual_seed(0)
        config = transformers.MobileNetV2Config(num_labels=1001, return_dict=False)
        model = transformers.MobileNetV2ForImageClassification(config).eval()
        for weights in (each for each in model.parameters() if each.ndim > 1):
            torch.nn.init.kaiming_normal_(weights)
        path.parent.mkdir(parents=True, exist_ok=True)
        names = {"input_names": ["pixel_values"], "dynamic_axes": {"pixel_values": {0: "batch"}}}
        torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), path, dynamo=False, **names)
    return path


def speedup(name: str, options: argparse.Namespace) -> float:
    case, folder = CASES.get(name, CASES["resnet"]), options.folder
    sizes = dict(zip(case.sizes, SHAPES[name], strict=True))
    path = (
        mobilenet(folder / f"{name}.onnx") if name == "mobilenet" else file_of(name, "onnx", folder)
    )
    model = tw.model(path, sizes=sizes)
    options.db.parent.mkdir(parents=True, exist_ok=True)
    if options.time:
        tw.tune(model, options.db, time=options.time)
    sides = [tw.compile(model, db) for db in (None, options.db)]
    request = case.request(np.random.default_rng(0), *SHAPES[name])
    usual, tuned = (next(iter(side(**request).values())) for side in sides)
    if not (error := np.abs(tuned - usual).max() / np.abs(usual).max()) <= TOLERANCE:
        sys.exit(f"{name}: tuning changes the output by {error:.1e} of its greatest value")
    rounds: list[list[float]] = []
    while len(rounds) < 5 or np.sum(rounds) < options.seconds:
        rounds.append([0, 0])
        for side in (0, 1)[:: -1 if len(rounds) % 2 else 1]:
            start = time.perf_counter()
            sides[side](**request)
            rounds[-1][side] = time.perf_counter() - start
    before, after = 1e3 * np.median(rounds, axis=0)
    low, ratio, high = np.percentile([a / b for a, b in rounds], [25, 50, 75])
    choices = model.network.choices(tw.deploy.query(options.db, model).config or {})
    print(f"{name}: {before:.2f} ms untuned, {after:.2f} ms tuned, {ratio:.3f}x", end="")
    print(f" (quartiles {low:.3f} and {high:.3f}); graph choices: {choices or 'usual'}", flush=True)
    return float(ratio)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=[*SHAPES], help=", ".join(SHAPES))
    parser.add_argument("--time", type=float, default=300, help="seconds of tuning for each")
    parser.add_argument("--seconds", type=float, default=5, help="of timing for each")
    parser.add_argument("--db", type=Path, default=Path("build/tuned-models.db"))
    parser.add_argument("--folder", type=Path, default=Path("build/models"), help="for the files")
    options = parser.parse_args()
    ratios = [speedup(name, options) for name in options.models]
    print(f"geometric mean {statistics.geometric_mean(ratios):.3f}x")


if __name__ == "__main__":
    main()
