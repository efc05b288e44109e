"""Time whole models in bf16 on the GPU, beside eager PyTorch and Inductor, by wall time.

    python benchmarks/gpu_models.py [--db tuning.db] [MODEL...]

It needs `torch`, `torchvision` and `transformers`. docs/benchmarks.md describes the method.
"""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import click
import torch
import torchvision
import transformers

ROUNDS = 7
ROUND_SECONDS = 0.04
WARM_UP_CALLS = 8
PEERS = ("eager", "inductor")


def _images(model: Any, batch: int) -> tuple[Any, Any]:
    """Channels-last, with batch norms that have seen data, so that values do not explode."""
    for module in model.modules():
        module.momentum = 1.0
    images, last = torch.randn(batch, 3, 224, 224), torch.channels_last
    model.train()(images)
    return model.to(memory_format=last), images.to(torch.bfloat16, memory_format=last)


def _qwen2() -> tuple[Any, Any]:
    """Four of Qwen2 1.5B's layers, on a prompt."""
    sizes = {"hidden_size": 1536, "intermediate_size": 8960, "vocab_size": 1000}
    heads = {"num_attention_heads": 12, "num_key_value_heads": 2}
    settings = transformers.Qwen2Config(**sizes, **heads, num_hidden_layers=4, use_cache=False)
    return transformers.Qwen2Model(settings), torch.randint(1000, (1, 2048))


MODELS: dict[str, Callable[[], tuple[Any, Any]]] = {
    "vit-base": lambda: (
        transformers.ViTModel(transformers.ViTConfig()),
        torch.randn(32, 3, 224, 224, dtype=torch.bfloat16),
    ),
    "convnext-tiny": lambda: _images(torchvision.models.convnext_tiny(layer_scale=0.5), 32),
    "roberta-base": lambda: (
        transformers.RobertaModel(transformers.RobertaConfig()),
        torch.randint(3, 1000, (1, 128)),
    ),
    "qwen2-layers": _qwen2,
    "resnet-50": lambda: _images(torchvision.models.resnet50(), 32),
}


def medians(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """Seconds from a call until its results are ready, from rounds in which the sides alternate."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            end = time.perf_counter() + ROUND_SECONDS
            while (start := time.perf_counter()) < end:
                call()
                torch.cuda.synchronize()
                samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in samples.items()}


@torch.no_grad()
def compare(name: str, db: Path | None, compiled: Any, gpu: Any) -> dict[str, float]:
    """Prints a row. All models compile at once, and then take turns at the GPU."""
    try:
        torch.manual_seed(0)
        with torch.device("cuda"):
            model, x = MODELS[name]()
        model = model.eval().to(torch.bfloat16)
        ours = partial(torch.compile, model, backend="tilewright")
        sides = {
            "eager": model,
            "inductor": torch.compile(model, mode="reduce-overhead"),
            "default": ours(options={"db": db}),
            "replay": ours(options={"db": db, "replay": True}),
            "freeze": ours(options={"db": db, "freeze": True}),
        }
        torch.backends.cudnn.allow_tf32, errors = False, {}
        exact = _first(deepcopy(model).float()(x.float() if x.is_floating_point() else x))
        torch.backends.cudnn.benchmark = True
        for side, run in sides.items():
            for _ in range(WARM_UP_CALLS):
                errors[side] = float((_first(run(x)).float() - exact).norm() / exact.norm())
    finally:
        compiled.wait()
    with gpu:
        seconds = medians({side: partial(run, x) for side, run in sides.items()})
        times = (f"{side} {seconds[side] * 1e3:.2f} ms ({errors[side]:.0e})" for side in sides)
        click.echo(f"{name:14}{'  '.join(times)}")
    return {f"{a} / {b}": seconds[b] / seconds[a] for a in sides if a not in PEERS for b in PEERS}


def _first(outputs: Any) -> Any:
    return outputs if isinstance(outputs, torch.Tensor) else outputs[0]


@click.command()
@click.option("--db", type=Path, help="Take configs from this database.")
@click.argument("names", nargs=-1, type=click.Choice(list(MODELS)))
def main(names: Sequence[str], db: Path | None) -> None:
    """Each row has times, and errors against eager f32. Ratios are our speed over a peer's."""
    names, spawn = names or list(MODELS), get_context("spawn")
    with spawn.Manager() as shared, ProcessPoolExecutor(len(names), spawn) as pool:
        turns = {"compiled": shared.Barrier(len(names)), "gpu": shared.Lock()}
        rows = list(pool.map(partial(compare, db=db, **turns), names))
    click.echo(torch.cuda.get_device_name())
    for pair in rows[0]:
        ratios = [row[pair] for row in rows]
        click.echo(f"{pair}: {statistics.geometric_mean(ratios):.2f}x, {min(ratios):.2f}x at least")


if __name__ == "__main__":
    main()
