"""Time whole models under the torch.compile back end, beside eager PyTorch and Inductor.

    python benchmarks/models.py [--db tuning.db] [--tune SECONDS] [MODEL...]

It needs `torch` and `transformers`. docs/benchmarks.md describes the method.
"""

import inspect
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import click
import torch
import transformers
from torch._inductor import config
from transformers.models.llama import modeling_llama as llama

import tilewright as tw

ROUNDS = 15
ROUND_SECONDS = 0.05
TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}

_LAYER_ARGUMENTS = inspect.signature(llama.LlamaDecoderLayer.forward).parameters
_CACHE = "cache" if "cache" in _LAYER_ARGUMENTS else "past_key_values"


class DecoderLayer(torch.nn.Module):
    """One of Llama 3.2 1B's, given the keys and values of the tokens before."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8}
        settings = transformers.LlamaConfig(
            **sizes, num_attention_heads=32, attn_implementation="sdpa"
        )
        self.layer = llama.LlamaDecoderLayer(settings, 0)

    def forward(self, hidden: Any, cos: Any, sin: Any, *past: Any) -> list[Any]:
        cache = _Past(*past) if past else None
        return [self.layer(hidden, position_embeddings=(cos, sin), **{_CACHE: cache})]


class _Past:
    def __init__(self, keys: Any, values: Any) -> None:
        self.keys, self.values = keys, values

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        return torch.cat([self.keys, keys], 2), torch.cat([self.values, values], 2)


def _image_model(model: Any) -> tuple[Any, list[Any]]:
    """With batch norms that have seen data, so that values neither vanish nor explode."""
    for module in model.modules():
        module.momentum = 1.0
    model.train()(torch.randn(4, 3, 224, 224))
    return model, [torch.randn(1, 3, 224, 224)]


def _decoder(tokens: int, past: int) -> tuple[Any, list[Any]]:
    angles = torch.rand(1, tokens, 64) * 6.28
    cache = [torch.randn(1, 8, past, 64) for _ in range(2 if past else 0)]
    return DecoderLayer(), [torch.randn(1, tokens, 2048), angles.cos(), angles.sin(), *cache]


MODELS: dict[str, Callable[[], tuple[Any, list[Any]]]] = {
    "resnet-50": lambda: _image_model(transformers.ResNetModel(transformers.ResNetConfig())),
    "mobilenet-v2": lambda: _image_model(
        transformers.MobileNetV2Model(transformers.MobileNetV2Config())
    ),
    "bert-base": lambda: (
        transformers.BertModel(transformers.BertConfig()),
        [torch.randint(1000, (1, 128))],
    ),
    "llama-prefill": lambda: _decoder(128, 0),
    "llama-decode": lambda: _decoder(1, 512),
}


def medians(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """Seconds a call, from rounds in which the sides alternate."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            count, start = 0, time.perf_counter()
            while not count or time.perf_counter() - start < ROUND_SECONDS:
                count += 1
                call()
            samples[name].append((time.perf_counter() - start) / count)
    return {name: statistics.median(each) for name, each in samples.items()}


def compare(name: str, type: str, db: Path | None, tune: float, inductor: bool) -> dict[str, float]:
    """Prints a row, and gives our speed over each other side's."""
    torch.manual_seed(0)
    torch._dynamo.reset()
    model, inputs = MODELS[name]()
    model = model.eval().to(TYPES[type])
    inputs = [x.to(TYPES[type]) if x.is_floating_point() else x for x in inputs]
    exact = model.float()(*(x.float() if x.is_floating_point() else x for x in inputs))[0]
    model.to(TYPES[type])
    report = tw.pytorch.explain(model, *inputs)
    if tune:
        tw.tune(Counter(report.workload), db or "tuning.db", time=tune, progress=False)
    sides = {
        "eager": model,
        "untuned": torch.compile(deepcopy(model), backend="tilewright", options={"db": None}),
    }
    if db:
        sides["tuned"] = torch.compile(deepcopy(model), backend="tilewright", options={"db": db})
    if inductor:
        sides["inductor"] = torch.compile(deepcopy(model))
        with config.patch(freezing=True):  # As an option, it would come too late for Dynamo.
            sides["inductor"](*inputs)
    errors = {
        side: float((run(*inputs)[0].float() - exact).norm() / exact.norm())
        for side, run in sides.items()
    }
    seconds = medians({side: lambda run=run: run(*inputs) for side, run in sides.items()})
    times = "  ".join(f"{side} {seconds[side] * 1e3:.2f} ms ({errors[side]:.0e})" for side in sides)
    click.echo(f"{name:13} {type:4} {report.share:6.1%}  {times}")
    ours, peers = seconds.keys() & {"untuned", "tuned"}, seconds.keys() & {"eager", "inductor"}
    return {f"{a} / {b}": seconds[b] / seconds[a] for a in sorted(ours) for b in sorted(peers)}


@click.command()
@click.option("--db", type=Path, help="Also time the winners of this database.")
@click.option("--tune", type=float, default=0, help="First tune each model for so many seconds.")
@click.option("--inductor/--no-inductor", default=True)
@click.option("--type", "types", type=click.Choice(list(TYPES)), multiple=True, default=list(TYPES))
@click.argument("names", nargs=-1, type=click.Choice(list(MODELS)))
@torch.no_grad()
def main(names: Sequence[str], types: Sequence[str], **how: Any) -> None:
    """Each row has our share of the arithmetic, then times, and errors against eager f32."""
    rows = [compare(name, type, **how) for name in names or MODELS for type in types]
    for pair in rows[0]:
        ratios = [row[pair] for row in rows]
        click.echo(f"{pair}: {statistics.geometric_mean(ratios):.2f}x, {min(ratios):.2f}x at least")


if __name__ == "__main__":
    main()
