"""Tune, check and time a workload on the GPU, beside cuBLASLt, cuDNN, FlashAttention and PyTorch.

    python benchmarks/gpu.py --db tuning.db --trials 24 benchmarks/workloads/gpu-dense.txt

docs/gpu.md describes the method.
"""

import json
import random
import statistics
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
from tilewright.targets import host

ROUNDS = 21
ROUND_SECONDS = 0.01
MOST_SETS = 64
LEAST_CALLS = 16
OURS = "tilewright"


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


def bound(kernel: Any, problem: Problem, tensors: Mapping[str, Any]) -> Callable[[], Any]:
    """A call with its weights packed beforehand, if the kernel packs any."""
    constants = {name: tensors[name] for name in problem.constants if kernel.packed_bytes}
    if "wei" in constants and problem.inputs["wei"].type.bits == 4:
        codes = constants["wei"].permute(problem.inputs["wei"].order).flatten()
        constants["wei"] = codes[::2] | codes[1::2] << 4
    rest = {name: tensor for name, tensor in tensors.items() if name not in constants}
    call = partial(kernel.bind(**constants), **rest)
    if not {"query", "diff_dst"} <= tensors.keys():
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
        self.samples.append(self._time(self._replays))

    def _time(self, replays: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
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
    calls = {name: [bound(kernel, problem, t) for t in sets] for name, kernel in kernels.items()}
    calls |= {name: [each[name] for each in theirs] for name in theirs[0]}
    sides = {name: Side(each, exact) for name, each in calls.items()}
    order = random.Random(0)  # Under a power limit, each side's clock depends on the one before.
    for _ in range(rounds):
        for side in order.sample(list(sides.values()), len(sides)):
            side.sample()
    return {
        name: {"seconds": statistics.median(side.samples), "error": side.error}
        for name, side in sides.items()
    }


def build(problem: Problem, db: Path | None) -> None:
    """Leave the kernel in the disk cache."""
    tw.compile(problem, db, target="cuda")


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--db", type=Path, help="Take configs from this database.")
@click.option("--trials", type=int, help="First tune into --db, with this many trials a problem.")
@click.option("--json", "as_json", is_flag=True, help="Print an object a line.")
@click.argument("problems", nargs=-1, required=True)
def main(problems: Sequence[str], db: Path | None, trials: int | None, as_json: bool) -> None:
    workload, model, ratios = read_workload(problems).problems, host.resolve("cuda").model, []
    if trials is not None:
        tw.tune(workload, db := db or Path("tuning.db"), target="cuda", trials=trials)
    with ProcessPoolExecutor(min(8, host.default_threads()), get_context("spawn")) as pool:
        list(pool.map(partial(build, db=db), workload))
    for problem in workload:
        kernel = tw.compile(problem, db, target="cuda")
        sides = compare(problem, {OURS: kernel})
        ours = sides[OURS]["seconds"]
        ratios.append(min(side["seconds"] for name, side in sides.items() if name != OURS) / ours)
        if as_json:
            about = {"problem": problem.text, "gpu": model, "config": dict(kernel.config)}
            click.echo(json.dumps({**about, "match": kernel.match, "sides": sides}))
            continue
        click.echo(f"{problem}\n  {kernel.config} ({kernel.match})")
        for name, side in sides.items():
            seconds, error = side["seconds"], side["error"]
            click.echo(
                f"  {name:16}{seconds * 1e6:9.1f} us{seconds / ours:7.2f}x  error {error:.1e}"
            )
    mean = statistics.geometric_mean(ratios)
    click.echo(f"{model}: {mean:.3f}x the fastest peer, {min(ratios):.2f}x at least", err=as_json)


if __name__ == "__main__":
    main()
