"""`tilewright bench`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tilewright.cli import options, output
from tilewright.tuner.report import units

if TYPE_CHECKING:
    from tilewright.deploy.database.records import Objective
    from tilewright.problems import Problem
    from tilewright.problems.samples import Point
    from tilewright.runtime.config import Config
    from tilewright.targets.machine import Machine
    from tilewright.tuner.measure.bench import Measurement

_ORIGINS = {
    "exact": "tuned",
    "nearest": "tuned at other sizes",
    "default": "default config: no record",
}


@options.command_over_problems("bench")
@options.db_if_any
@options.target
@options.threads
@options.cold_cache
@options.instances
@options.cores
@options.as_json
@options.strict
def command(
    problems: Sequence[str],
    db: Path | None,
    target: str,
    threads: int | None,
    cold_cache: bool,
    instances: int,
    cores: tuple[int, ...],
    as_json: bool,
    strict: bool,
) -> None:
    """Check and time each problem's tuned kernel, or its default one if there is no record."""
    from tilewright.cli.selection import Selection
    from tilewright.deploy.database.records import Objective
    from tilewright.tuner.measure.bench import measure
    from tilewright.tuner.measure.measurer import Setup
    from tilewright.tuner.measure.pool import Pool

    setup = Setup(target, threads, Objective(cold_cache, instances), cores)
    machine, selection = setup.machine(), Selection.read(problems, target=setup.target)
    selection.keep_supported(machine)
    kernels = [_kernel(db, each, machine, setup.objective) for each in selection.announce(strict)]
    if not as_json:
        click.echo(f"{units.machine_name(machine)}, cache {setup.objective}")
    with Pool(1, cores) as pool:
        for problem, config, kind, calls in kernels:
            points = [point for point, _ in calls]
            timed = measure(pool, setup, problem, machine, config, points)
            for (point, own), found in zip(calls, timed, strict=True):
                key, operations = problem.near(point).key, problem.at(point).operations
                if as_json:
                    where = {"machine": machine.model, "target": machine.target.name}
                    output.json_line(
                        problem=key,
                        kind=kind,
                        config=own,
                        **where,
                        threads=machine.threads,
                        **asdict(setup.objective),
                        operations=operations,
                        **asdict(found),
                    )
                else:
                    click.echo(
                        f"\n{key}\n  kernel   {found.instructions}, {own} ({_ORIGINS[kind]})"
                    )
                    _describe(found, operations)


def _kernel(
    db: Path | None, problem: "Problem", machine: "Machine", objective: "Objective"
) -> "tuple[Problem, Config, str, list[tuple[Point, Config]]]":
    """What to build, and the sizes to time it at, each with the config that runs there.

    A range is timed at its parts' sample points. A size in it that has no record of its own is
    timed in the range's kernel, as it would be called.
    """
    from tilewright.cli.selection import config_for
    from tilewright.deploy.ranges import range_space
    from tilewright.problems import ranges

    config, kind = config_for(db, problem, machine, objective)
    if not problem.ranges or (problem.is_part and kind == "exact"):
        return problem, config, kind, [(problem.sample_point, config)]
    if not problem.is_part:
        parts = range_space(problem, machine).parted(config)
        return problem, config, kind, [(part.at, own) for part, own in parts]
    whole, point = ranges.whole_of(problem), problem.sample_point
    config, kind = config_for(db, whole, machine, objective)
    parts = range_space(whole, machine).parted(config)
    _, own = parts[ranges.serving(whole, [part for part, _ in parts], point)]
    return whole, config, "nearest" if kind == "exact" else kind, [(point, own)]


def _describe(found: "Measurement", operations: int) -> None:
    speed = units.rate(operations / found.seconds), units.share(found.share, found.limit)
    time = f"{units.duration(found.seconds)} (spread {found.spread:.1%})"
    click.echo(f"  time     {', '.join([time, *(part for part in speed if part != '-')])}")
    click.echo(f"  creation {units.duration(found.creation_seconds)}")
    click.echo(
        f"  memory   {units.size(found.code_bytes)} code, {units.size(found.packed_bytes)} packed,"
        f" {units.size(found.scratch_bytes)} scratch"
    )
