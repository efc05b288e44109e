"""Time this Tilewright against another installation of it, such as the last release, in one run.

    python benchmarks/against.py OTHER/.venv/bin/python benchmarks/workloads/cpu-dense.txt
    python benchmarks/against.py OTHER/.venv/bin/python --models

Each side is a process that uses public names alone, with default configs. They take turns, and the
one that waits is stopped, so that its threads cannot spin. Models need `torch` and `transformers`.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import click
import numpy as np

import tilewright as tw

ROUND_SECONDS = 0.02


def kernel_call(text: str) -> tuple[Callable[[], object], float]:
    """A call on random tensors with the constants bound, and the seconds that compiling took."""
    problem, rng, start = tw.problem(text), np.random.default_rng(0), time.perf_counter()
    kernel = tw.compile(problem)
    seconds, tensors = time.perf_counter() - start, {}
    for name, spec in (problem.inputs | problem.outputs).items():
        if spec.default is None:
            values = rng.uniform(0.5, 7 if spec.type.is_integer else 1, spec.span)
            memory = np.empty(spec.span + 4096, spec.dtype)  # Both sides' start on a page.
            memory = memory[-memory.ctypes.data % 4096 // memory.itemsize :][: spec.span]
            memory[:] = values.astype("f4").astype(spec.dtype)
            strides = [stride * memory.itemsize for stride in spec.layout.strides]
            tensors[name] = np.ndarray(spec.shape, spec.dtype, memory, strides=strides)
    kernel = kernel.bind(**{n: tensors.pop(n) for n in problem.constants if n in tensors})
    return lambda: kernel(**tensors), seconds


def model_call(text: str) -> tuple[Callable[[], object], float]:
    import torch
    from models import MODELS, TYPES

    name, type = text.split()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    torch._dynamo.reset()
    model, inputs = MODELS[name]()
    inputs = [x.to(TYPES[type]) if x.is_floating_point() else x for x in inputs]
    fast = torch.compile(model.eval().to(TYPES[type]), backend="tilewright", options={"db": None})
    start = time.perf_counter()
    fast(*inputs)
    return lambda: fast(*inputs), time.perf_counter() - start


def serve(prepare: Callable[[str], tuple[Callable[[], object], float]]) -> None:
    """Answers a problem with its time to compile, and an empty line with the time of a call."""
    call, _ = kernel_call("eltwise 8")  # It imports the compiler.
    for line in sys.stdin:
        if line.strip():
            call, seconds = prepare(line.strip())
        else:
            call()
            count, start = 0, time.perf_counter()
            while not count or time.perf_counter() - start < ROUND_SECONDS:
                count += 1
                call()
            seconds = (time.perf_counter() - start) / count
        print(seconds, flush=True)


class Side:
    def __init__(self, python: str, models: bool, cache: str) -> None:
        environment = os.environ | {"TILEWRIGHT_CACHE": cache}
        environment.pop("OMP_WAIT_POLICY", None)
        command = [python, __file__, "--serve", *["--models"] * models, python]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, env=environment, text=True, **pipes)

    def ask(self, line: str = "") -> float:
        self.process.send_signal(signal.SIGCONT)
        print(line, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        self.process.send_signal(signal.SIGSTOP)
        return float(answer)


def compare(title: str, texts: Sequence[str], sides: Sequence[Side], rounds: int) -> None:
    ratios, builds = [], []
    for text in texts:
        builds.append([side.ask(text) for side in sides])
        ours, theirs = zip(*([side.ask() for side in sides] for _ in range(rounds)), strict=True)
        ratios.append(statistics.median(b / a for a, b in zip(ours, theirs, strict=True)))
        click.echo(f"{ratios[-1]:6.3f} {statistics.median(ours) * 1e3:9.3f} ms  {text}")
    ours, theirs = np.sum(builds, 0)
    click.echo(
        f"{title}: {statistics.geometric_mean(ratios):.3f}x the other's speed, {min(ratios):.2f}x "
        f"at least; compiling took {ours:.1f} s against {theirs:.1f} s"
    )


@click.command()
@click.option("--models", is_flag=True, help="Time those of models.py, under torch.compile.")
@click.option("--rounds", default=15)
@click.option("--serve", "serving", is_flag=True, hidden=True)
@click.argument("other")
@click.argument("workloads", nargs=-1, type=Path)
def main(models: bool, rounds: int, serving: bool, other: str, workloads: Sequence[Path]) -> None:
    """OTHER is the Python of the other installation. A row has the median of paired ratios."""
    if serving:
        return serve(model_call if models else kernel_call)
    with tempfile.TemporaryDirectory() as cache:
        pythons = enumerate((sys.executable, other))
        sides = [Side(python, models, f"{cache}/{i}") for i, python in pythons]
        try:
            if models:
                from models import MODELS, TYPES

                compare("models", [f"{m} {type}" for m in MODELS for type in TYPES], sides, rounds)
            for workload in workloads:
                listing = [other, "-m", "tilewright", "list", str(workload)]
                lines = subprocess.check_output(listing, text=True).splitlines()
                compare(workload.name, [line.partition("#")[0] for line in lines], sides, rounds)
        finally:
            for side in sides:
                side.process.kill()
    return None


if __name__ == "__main__":
    main()
