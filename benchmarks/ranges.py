"""Time kernels whose outer sizes are ranges against those made for the one shape, both untuned.

    python benchmarks/ranges.py benchmarks/workloads/cpu-dense.txt

A batch ranges from 1 to 64, and rows and sequences from 1 to 8,192; with `--images`, so do an
image's sides. Both kernels run on the same buffers, in alternate rounds, after a check.
With `--target cuda`, calls are timed by graph replay. The host's choice of a part is no part of a
graph, so only the part that it would choose is built.
"""

import re
import statistics
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import click

from tilewright.problems import Problem, parse, read_workload, sizes
from tilewright.problems.errors import TilewrightError
from tilewright.runtime import module_cache
from tilewright.runtime.module import CompiledModule
from tilewright.schedules.compiler import build
from tilewright.schedules.registry import default_config, for_target, space_of
from tilewright.targets import host
from tilewright.targets.machine import Machine
from tilewright.tuner.check.case import Case
from tilewright.tuner.check.gpu_case import case_for
from tilewright.tuner.measure.device import device_for
from tilewright.tuner.measure.timing import Samples


def with_ranges(problem: Problem, images: bool) -> tuple[Problem, dict[str, int]]:
    """The problem with names for its outer sizes, and their values in it."""
    driver, *options, descriptor = problem.text.split()
    point: dict[str, int] = {}
    lows: dict[str, int] = {}

    def size(name: str, value: str, low: int = 1) -> str:
        if point.setdefault(name, int(value)) != int(value):
            return value  # It broadcasts, or is reduced.
        lows[name] = min(low, int(value))
        return f"{{{name}}}"

    if "mb" in descriptor:
        descriptor = re.sub(r"(?<=mb)\d+", lambda m: size("batch", m[0]), descriptor)
        if images and driver == "resampling":
            given = dict(re.findall(r"([io][dhw])(\d+)", descriptor))
            for key in (key for key in given if key[0] == "i"):
                times = int(given[f"o{key[1]}"]) // int(given[key])
                size(key, given[key])
                sides = f"{key}{{{key}}}o{key[1]}{{{key}*{times}}}"
                descriptor = re.sub(rf"{key}\d+o{key[1]}\d+", sides, descriptor)
        elif images:
            descriptor = re.sub(r"o[dhw]\d+", "", descriptor)
            descriptor = re.sub(r"(i[dhw])(\d+)", lambda m: m[1] + size(m[1], m[2], 7), descriptor)
    else:
        shapes = [shape.split("x") for shape in descriptor.split(":")]
        for (tensor, dim), name in outer_dimensions(driver, shapes, images).items():
            shapes[tensor][dim] = size(name, shapes[tensor][dim])
        descriptor = ":".join(map("x".join, shapes))
    highs = {name: max(2 * n, 64 if name == "batch" else 8192) for name, n in point.items()}
    ranges = "+".join(f"{name}={lows[name]}:{highs[name]}" for name in point)
    return parse(f"{driver} --size={ranges} {' '.join(options)} {descriptor}"), point


def outer_dimensions(
    driver: str, shapes: Sequence[Sequence[str]], images: bool
) -> dict[tuple[int, int], str]:
    """The name for each dimension of each tensor that varies in use."""
    rank = len(shapes[0])
    if driver == "sdpa":
        lengths = {(0, 2): "queries", (1, 3): "keys", (2, 2): "keys"}
        return {(tensor, 0): "batch" for tensor in range(3)} | lengths
    if driver == "matmul":
        return {(0, rank - 2): "rows"}
    names = {0: "rows"} if rank < 3 else {0: "batch", rank - 2: "rows"}
    if driver == "reorder" and rank == 4:
        names = {0: "batch"} | ({2: "height", 3: "width"} if images else {})
    return {(tensor, dim): name for tensor in range(len(shapes)) for dim, name in names.items()}


def built(problem: Problem, machine: Machine, point: Mapping[str, int]) -> CompiledModule:
    config = default_config(problem, machine)
    if problem.ranges and machine.target.backend.on_device:
        space = space_of(problem, machine, config)
        values = [sizes.evaluated(measure, point) for measure in problem.measures]
        config, home = next(
            (own, home)
            for (part, own), home in zip(space.parted(config), space.homes(config), strict=True)
            if all(n is None or value <= n for value, n in zip(values, part.limits, strict=True))
        )
        problem = problem.near(home)
    return module_cache.remembered(
        "object", problem, machine, config, lambda: build(problem, machine, config)
    )


class Row(NamedTuple):
    text: str
    ratio: float | None = None
    compiling: Sequence[float] = (0, 0)


def compare(problem: Problem, target: str, images: bool, rounds: int) -> Row:
    machine = host.resolve(target, None)
    fixed, modules, compiling = for_target(problem, machine.target), [], []
    try:
        ranged, point = with_ranges(fixed, images)
        for each in (fixed, ranged):
            start = time.perf_counter()
            modules.append(built(each, machine, point))
            compiling.append(time.perf_counter() - start)
    except TilewrightError as error:
        return Row(f"refused {fixed}: {error}")
    if not rounds:
        return Row(f"built {fixed}", None, compiling)
    device = device_for(machine)
    case = (case_for if machine.target.backend.on_device else Case)(ranged, sizes=point)
    runners = [device.load(device.link(module), case) for module in modules]
    case.check(runners[1].run)
    theirs, ours = (Samples(runner, cold=False) for runner in runners)
    for _ in range(rounds):
        theirs.take()
        ours.take()
    ratio, seconds = ours.speedup(theirs)[0], statistics.median(theirs.values)
    return Row(f"{ratio:6.3f} {seconds * 1e3:9.3f} ms  {fixed}", ratio, compiling)


@click.command()
@click.option("--target", default="host")
@click.option("--images", is_flag=True, help="Make ranges of the sides of images too.")
@click.option("--match", default="", help="Take only the problems that this expression finds.")
@click.option("--build-only", is_flag=True, help="Fill the cache, and time nothing.")
@click.option("--rounds", default=21)
@click.option("--jobs", default=8, help="Processes for a GPU, at which they take turns.")
@click.argument("workloads", nargs=-1, required=True)
def main(
    target: str,
    images: bool,
    match: str,
    build_only: bool,
    rounds: int,
    jobs: int,
    workloads: Sequence[str],
) -> None:
    """A row has the ranged kernel's speed over the fixed one's, and the fixed one's time."""
    one = partial(compare, target=target, images=images, rounds=0 if build_only else rounds)
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        each = pool.map if host.resolve(target, None).target.backend.on_device else map
        listed = ((path, read_workload([path]).problems) for path in workloads)
        results = [
            (path, each(one, [p for p in problems if re.search(match, p.text)]))
            for path, problems in listed
        ]
        for path, rows in results:
            report(Path(path).name, rows)


def report(name: str, rows: Iterable[Row]) -> None:
    ratios, fixed, ranged = [], 0.0, 0.0
    for row in rows:
        click.echo(row.text)
        ratios += [row.ratio] if row.ratio else []
        fixed, ranged = fixed + row.compiling[0], ranged + row.compiling[1]
    if ratios:
        mean = statistics.geometric_mean(ratios)
        click.echo(f"{name}: {mean:.3f} by geometric mean, {min(ratios):.2f} least")
    click.echo(f"compiling took {ranged:.1f} s against {fixed:.1f} s")


if __name__ == "__main__":
    main()
