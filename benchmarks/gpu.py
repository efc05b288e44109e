"""Tune, check and time a workload on the GPU, beside cuBLASLt, cuDNN, FlashAttention and PyTorch.

    python benchmarks/gpu.py --db tuning.db --time 45 benchmarks/workloads/gpu-wide.txt

docs/gpu.md describes the method.
"""

import json
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import click
import gpu_peers
import torch

import tilewright as tw
from tilewright.problems import Problem, read_workload
from tilewright.problems.tensor import TensorSpec
from tilewright.runtime.config import Config
from tilewright.targets import affinity, host

ROUNDS = 7
ROUND_SECONDS = 0.02
SETTLING = 3
"""Untimed rounds, in which a GPU at its power limit moves to the clock that this side allows."""
MOST_SETS = 64
LEAST_CALLS = 16
OURS, DEFAULT, ALONE = "tilewright", "default", "backward alone"
TUNERS_A_CORE = 2
GRACE_SECONDS = 10


def random_tensor(name: str, spec: TensorSpec) -> Any:
    """In the argument's layout; 4-bit values take a byte each."""
    type = spec.dtype.name.replace("int4", "int8")
    if spec.type.is_integer:
        values = torch.randint(spec.type.limits[0], spec.type.limits[1] + 1, spec.shape, device=0)
    elif name.endswith("_scales"):
        values = (torch.rand(spec.shape, device=0) + 0.5) / 64
    else:
        values = torch.randn(spec.shape, device=0)
    where = {"dtype": getattr(torch, type), "device": 0}
    return torch.empty_strided(spec.shape, spec.layout.strides, **where).copy_(values)


def input_sets(problem: Problem) -> list[dict[str, Any]]:
    """Enough to overflow L2 three times, so that each call finds its inputs in memory."""
    size = sum(spec.nbytes for spec in problem.inputs.values())
    count = min(MOST_SETS, 1 + -(-3 * torch.cuda.get_device_properties(0).L2_cache_size // size))
    specs = problem.inputs.items()
    sets = [{name: random_tensor(name, spec) for name, spec in specs} for _ in range(count)]
    for name in getattr(problem, "runtime_parameters", ()):
        for tensors in sets:
            tensors[name].fill_(problem.typical(name))
    for tensors in sets:
        if "offsets" in tensors:
            tensors["offsets"].copy_(torch.tensor(problem.sizes).cumsum(0))
        if "variance" in tensors:
            tensors["variance"], tensors["mean"] = torch.var_mean(tensors["src"].float(), -1, False)
    return sets


def needs_forward(problem: Problem) -> bool:
    return {"query", "diff_dst"} <= problem.inputs.keys()


def bound(
    kernel: Any, problem: Problem, tensors: Mapping[str, Any], alone: bool
) -> Callable[[], Any]:
    """A call with its weights packed beforehand, if the kernel packs any."""
    constants = {name: tensors[name] for name in problem.constants if kernel.packed_bytes}
    if "wei" in constants and problem.inputs["wei"].type.bits == 4:
        codes = constants["wei"].permute(problem.inputs["wei"].order).flatten()
        constants["wei"] = codes[::2] | codes[1::2] << 4
    rest = {name: tensor for name, tensor in tensors.items() if name not in constants}
    call = partial(kernel.bind(**constants), **rest)
    if alone or not needs_forward(problem):
        return call
    forward = tw.compile(problem.forward, target="cuda")  # The peers cannot leave it out.
    operands = {name: tensors[name] for name in problem.forward.inputs}
    return lambda: (forward(**operands), call())[1]


def error_of(results: Any, exact: Any) -> float:
    """The largest of the outputs' relative errors."""
    if not isinstance(exact, torch.Tensor):
        results = [results] if isinstance(results, torch.Tensor) else results
        return max(error_of(*pair) for pair in zip(results, exact, strict=True))
    return float((results.double().reshape(exact.shape) - exact).norm() / exact.norm())


class Side:
    """One contender's calls, an input set each, captured in a CUDA graph."""

    def __init__(self, calls: Sequence[Callable[[], Any]], exact: Any) -> None:
        self._calls = calls = [*calls] * -(-LEAST_CALLS // len(calls))
        self.error = error_of(calls[0](), exact)
        self._graph, self.samples = torch.cuda.CUDAGraph(), []
        with torch.cuda.graph(self._graph):
            for call in calls:
                call()
        self._replays = max(1, round(ROUND_SECONDS / self._time(1) / len(calls)))

    def sample(self) -> None:
        self.samples.append(self._time(self._replays, SETTLING * self._replays))

    def _time(self, replays: int, untimed: int = 1) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(untimed):
            self._graph.replay()
        start.record()
        for _ in range(replays):
            self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / replays / len(self._calls)


def compare(problem: Problem, kernels: Mapping[str, Any], rounds: int = ROUNDS) -> dict[str, Any]:
    """The median seconds and the relative error of each kernel and peer, in alternating rounds."""
    sets = input_sets(problem)
    exact, theirs = gpu_peers.exact(problem, sets[0]), [gpu_peers.peers(problem, t) for t in sets]
    calls = {
        name: [bound(kernel, problem, t, name == ALONE) for t in sets]
        for name, kernel in kernels.items()
    }
    calls |= {name: [each[name] for each in theirs] for name in theirs[0]}
    sides = {name: Side(each, exact) for name, each in calls.items()}
    order = random.Random(0)
    for _ in range(rounds):
        for side in order.sample(list(sides.values()), len(sides)):
            side.sample()
    return {
        name: {"seconds": statistics.median(side.samples), "error": side.error}
        for name, side in sides.items()
    }


def build(problem: Problem, db: Path | None) -> None:
    """Leave the kernels in the disk cache, so that the process that times them needs no TVM."""
    tw.compile(problem, db, target="cuda")
    if needs_forward(problem):
        tw.compile(problem.forward, target="cuda")


def tune(problems: Sequence[str], db: Path, **options: Any) -> None:
    try:
        tw.tune(problems, db, target="cuda", progress=False, **options)
    except KeyboardInterrupt:
        click.echo(f"out of time: {'; '.join(problems)}", err=True)


def tune_together(workload: Sequence[Problem], db: Path, **budget: Any) -> None:
    """Give each problem a tuner, as far as the cores allow, so a slow reference delays no other.

    They take turns at the GPU. One that still runs well after the time limit is interrupted.
    """
    cores, texts = sorted(affinity.cpus()), [problem.text for problem in workload]
    count, tuners = min(len(texts), TUNERS_A_CORE * len(cores)), []
    for i in range(count):
        own = partial(tune, texts[i::count], db, cores=cores[i % len(cores) :: count], **budget)
        tuners.append(get_context("spawn").Process(target=own))
        tuners[-1].start()
    limit = budget["time"] and time.monotonic() + budget["time"] + GRACE_SECONDS + len(texts)
    for tuner in tuners:
        tuner.join(limit and max(0, limit - time.monotonic()))
    for tuner in tuners:
        if tuner.is_alive():
            os.kill(tuner.pid, signal.SIGINT)
            tuner.join()


def measure(problem: Problem, db: Path | None) -> dict[str, Any]:
    """With a database, the default config is timed too, and the stored time is looked up."""
    kernel, default = (tw.compile(problem, each, target="cuda") for each in (db, None))
    kernels = {OURS: kernel} | ({DEFAULT: default} if default.config != kernel.config else {})
    stored = tw.deploy.query(db, problem, target="cuda", strict=True).seconds if db else None
    sides = compare(
        problem, kernels | ({ALONE: kernel} if stored and needs_forward(problem) else {})
    )
    seconds = {name: side["seconds"] for name, side in sides.items()}
    peer = min(each for name, each in seconds.items() if name not in (OURS, DEFAULT, ALONE))
    return {
        "problem": problem.text,
        "config": dict(kernel.config),
        "match": kernel.match,
        "sides": sides,
        "ratio": peer / seconds[OURS],
        "untuned": peer / seconds.get(DEFAULT, seconds[OURS]),
        "stored": stored and stored / seconds.get(ALONE, seconds[OURS]),
    }


def show(result: Mapping[str, Any]) -> None:
    click.echo(f"{result['problem']}\n  {Config(result['config'])} ({result['match']})")
    for name, side in result["sides"].items():
        seconds, error = side["seconds"], side["error"]
        ratio = seconds / result["sides"][OURS]["seconds"]
        click.echo(f"  {name:16}{seconds * 1e6:9.1f} us{ratio:7.2f}x  error {error:.1e}")
    if result["stored"]:
        ratios = f"untuned {result['untuned']:.2f}x, tuned {result['ratio']:.2f}x"
        click.echo(f"  {ratios}; the stored time is {result['stored'] - 1:+.1%} from this")


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--db", type=Path, help="Take configs from this database, and time the defaults too.")
@click.option("--trials", type=int, help="First tune into --db, with this many trials a problem.")
@click.option("--time", "seconds", type=float, help="First tune into --db, for this many seconds.")
@click.option("--records", type=Path, help="Write the best trials of --db here, as for logs/.")
@click.option("--json", "as_json", is_flag=True, help="Print an object a line.")
@click.argument("problems", nargs=-1, required=True)
def main(
    problems: Sequence[str],
    db: Path | None,
    trials: int | None,
    seconds: float | None,
    records: Path | None,
    as_json: bool,
) -> None:
    workload, model, results = read_workload(problems).problems, host.resolve("cuda").model, []
    if trials is not None or seconds is not None:
        tune_together(workload, db := db or Path("tuning.db"), trials=trials, time=seconds)
    if db and records:
        export = "db", "export", "--db", db, "--keep", "24", "-o", records
        subprocess.run([sys.executable, "-m", "tilewright", *export], check=True)
    with ProcessPoolExecutor(min(16, host.default_threads()), get_context("spawn")) as pool:
        for built in [pool.submit(build, p, each) for each in {db, None} for p in workload]:
            built.result()
    for problem in workload:
        results.append(result := measure(problem, db))
        click.echo(json.dumps({"gpu": model, **result})) if as_json else show(result)
    for name, key in (
        {"untuned": "untuned", "tuned": "ratio"} if db else {"untuned": "ratio"}
    ).items():
        ratios = [result[key] for result in results]
        mean = f"{statistics.geometric_mean(ratios):.3f}x the fastest peer"
        click.echo(f"{model}, {name}: {mean}, {min(ratios):.2f}x at least", err=as_json)
    if gaps := [result["stored"] - 1 for result in results if result["stored"]]:
        near = f"{sum(abs(gap) <= 0.05 for gap in gaps)} of {len(gaps)} within 5%"
        click.echo(f"stored times: {near}, {min(gaps):+.1%} to {max(gaps):+.1%}", err=as_json)


if __name__ == "__main__":
    main()
