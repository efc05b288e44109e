"""Time whole models in bf16 on the GPU, beside eager PyTorch and Inductor, by wall time.

    python benchmarks/gpu_models.py [--db tuning.db] [--tune SECONDS] [MODEL...]

It needs `torch`, `torchvision` and `transformers`. docs/benchmarks.md describes the method.
"""

import statistics
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import click

from tilewright.targets import affinity

MODELS = ("vit-base", "convnext-tiny", "roberta-base", "qwen2-layers", "resnet-50")
PEERS = ("eager", "inductor")


def call(function: str, *arguments: Any) -> Any:
    """Only the models' processes import PyTorch, which can take longer than compiling."""
    return getattr(import_module("gpu_model_process"), function)(*arguments)


@click.command()
@click.option("--db", type=Path, help="Also time the winners of this database.")
@click.option("--tune", type=float, default=0, help="First tune each model for so many seconds.")
@click.argument("names", nargs=-1, type=click.Choice(MODELS))
def main(names: Sequence[str], db: Path | None, tune: float) -> None:
    """Each row has times, and errors against eager f32. Ratios are our speed over a peer's."""
    db, rows = db or (Path("tuning.db") if tune else None), []
    with ExitStack() as stack:  # The models compile at once, and then take turns at the GPU.
        start = partial(ProcessPoolExecutor, 1, get_context("spawn"))
        processes = {name: stack.enter_context(start()) for name in names or MODELS}
        cores = sorted(affinity.cpus())
        shares = [cores[i % len(cores) :: len(processes)] for i in range(len(processes))]
        for prepared in [each.submit(call, "prepare", name) for name, each in processes.items()]:
            prepared.result()
        tuners = zip(processes.values(), shares, strict=True) if tune else ()
        for tuned in [each.submit(call, "tune", db, tune, share) for each, share in tuners]:
            tuned.result()
        for built in [each.submit(call, "add_tuned", db) for each in processes.values() if db]:
            built.result()
        for name, process in processes.items():
            seconds, errors, device = process.submit(call, "measure").result()
            times = (f"{side} {t * 1e3:.2f} ms ({errors[side]:.0e})" for side, t in seconds.items())
            click.echo(f"{name:14}{'  '.join(times)}")
            rows.append(seconds)
    click.echo(device)
    for side, peer in product((side for side in rows[0] if side not in PEERS), PEERS):
        ratios = [seconds[peer] / seconds[side] for seconds in rows]
        mean = statistics.geometric_mean(ratios)
        click.echo(f"{side} / {peer}: {mean:.2f}x, {min(ratios):.2f}x at least")


if __name__ == "__main__":
    main()
