"""Time a text service's requests, of random batch and length, beside eager PyTorch and Inductor.

    python benchmarks/text_requests.py [--count 200] [--no-inductor] [MODEL...]

It needs `torch` and `transformers`, and downloads models. docs/benchmarks.md describes the method.
"""

import random
import time
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import click
import torch
import transformers
from stalls import counted, told
from torch._inductor import config

MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased")
WARM_UP = ((3, 40), (1, 24), (16, 256))


def request(batch: int, length: int) -> dict[str, Any]:
    """Texts of random lengths, padded to the longest."""
    lengths = torch.tensor([length, *(random.randint(2, length) for _ in range(batch - 1))])
    mask = (torch.arange(length) < lengths[:, None]).long()
    return {"input_ids": torch.randint(1000, 20000, mask.shape) * mask, "attention_mask": mask}


def compare(name: str, count: int, inductor: bool) -> None:
    random.seed(0)
    torch.manual_seed(0)
    torch._dynamo.reset()
    model = transformers.AutoModel.from_pretrained(name).eval()
    sides = {"eager": model, "ours": torch.compile(model, backend="tilewright", dynamic=True)}
    if inductor:
        sides["inductor"] = torch.compile(deepcopy(model), dynamic=True)
    click.echo(f"{name}: {sum(p.nbytes for p in model.parameters()) >> 20} MiB of weights")
    for side, run in sides.items():
        start = time.perf_counter()
        with config.patch(freezing=side == "inductor"), counted() as counts:
            for shape in WARM_UP:
                run(**request(*shape))
        click.echo(f"  warm-up of {side}: {time.perf_counter() - start:.1f} s, {told(counts)}")

    seconds: dict[str, list[float]] = {side: [] for side in sides}
    error = 0.0
    with counted() as counts:
        for _ in range(count):
            given, results = request(random.randint(1, 16), random.randint(4, 256)), {}
            for side in random.sample(list(sides), len(sides)):
                start = time.perf_counter()
                results[side] = sides[side](**given)[0]
                seconds[side].append(time.perf_counter() - start)
            error = max(error, float((results["ours"] - results["eager"]).abs().max()))
    click.echo(f"  {count} requests: {told(counts)}; ours differ from eager's by {error:.0e}")
    for side in (side for side in sides if side != "ours"):
        theirs, ours = seconds[side], seconds["ours"]
        least = min(a / b for a, b in zip(theirs, ours, strict=True))
        times = f"{sum(ours):.2f} s against {sum(theirs):.2f} s"
        click.echo(f"  {sum(theirs) / sum(ours):.2f}x {side} ({times}), {least:.2f}x at least")


@click.command()
@click.option("--count", default=200, help="The number of requests.")
@click.option("--inductor/--no-inductor", default=True)
@click.argument("names", nargs=-1)
@torch.no_grad()
def main(names: Sequence[str], count: int, inductor: bool) -> None:
    """Ratios are our speed over a peer's: in total, and for the worst request."""
    for name in names or MODELS:
        compare(name, count, inductor)


if __name__ == "__main__":
    main()
