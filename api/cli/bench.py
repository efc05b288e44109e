"""`tilewright bench`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tilewright.cli import options, output
from tilewright.tuner.report import units

if TYPE_CHECKING:
    from tilewright.tuner.measure.bench import Measurement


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
    from tilewright.cli.selection import Selection, config_for
    from tilewright.deploy.database.records import Objective
    from tilewright.tuner.measure.bench import measure
    from tilewright.tuner.measure.measurer import Setup
    from tilewright.tuner.measure.pool import Pool

    setup = Setup(target, threads, Objective(cold_cache, instances), cores)
    machine, selection = setup.machine(), Selection.read(problems, target=setup.target)
    selection.keep_supported(machine)
    configs = {
        problem: config_for(db, problem, machine, setup.objective)
        for problem in selection.announce(strict)
    }
    if not as_json:
        click.echo(f"{units.machine_name(machine)}, cache {setup.objective}")
    with Pool(1, cores) as pool:
        for problem, (config, kind) in configs.items():
            found = measure(pool, setup, problem, machine, config)
            if as_json:
                where = {"machine": machine.model, "target": machine.target.name}
                output.json_line(
                    problem=problem.key,
                    kind=kind,
                    config=config,
                    **where,
                    threads=machine.threads,
                    **asdict(setup.objective),
                    operations=problem.operations,
                    **asdict(found),
                )
            else:
                origin = "tuned" if kind == "exact" else "default config: no record"
                click.echo(f"\n{problem.key}\n  kernel   {found.instructions}, {config} ({origin})")
                _describe(found, problem.operations)


def _describe(found: "Measurement", operations: int) -> None:
    speed = units.rate(operations / found.seconds), units.share(found.share, found.limit)
    time = f"{units.duration(found.seconds)} (spread {found.spread:.1%})"
    click.echo(f"  time     {', '.join([time, *(part for part in speed if part != '-')])}")
    click.echo(f"  creation {units.duration(found.creation_seconds)}")
    click.echo(
        f"  memory   {units.size(found.code_bytes)} code, {units.size(found.packed_bytes)} packed,"
        f" {units.size(found.scratch_bytes)} scratch"
    )
