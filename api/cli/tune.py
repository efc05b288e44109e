"""`tilewright tune`."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tilewright.cli import options, output
from tilewright.tuner.report import units
from tilewright.tuner.report.outcome import outcome

if TYPE_CHECKING:
    from tilewright.tuner.search.tasks import Result


@options.command_over_problems("tune")
@options.db
@options.target
@options.threads
@click.option(
    "--trials",
    type=click.IntRange(0),
    metavar="N",
    help="Trials for each problem, those already stored included.",
)
@click.option("--time", type=float, metavar="S", help="Seconds for all of the problems.")
@options.rows
@options.cold_cache
@options.instances
@options.cores
@click.option("--cluster", metavar="ADDRESS", help="Tune on the workers of this Dask scheduler.")
@options.seed
@options.strict
def command(
    problems: Sequence[str], db: Path, rows: tuple[int, int] | None, strict: bool, **how: Any
) -> None:
    """Search for the fastest configs, and store every trial.

    With no budget it stops when gains dry up, in five minutes at most. A rerun resumes.
    """
    from tilewright.cli.selection import Selection
    from tilewright.problems.ranges import whole_of
    from tilewright.targets import host
    from tilewright.tuner.tune import tune

    selection = Selection.read(problems, rows, target=how["target"])
    if how["cluster"] is None:
        selection.keep_supported(host.resolve(how["target"], how["threads"]))
    weights = selection.announce(strict)
    calls = {part: n for part, n in selection.calls.items() if whole_of(part) in weights}
    results = tune(weights | calls, db, **how)
    for result in results:
        if result.failures:
            count = f"{result.failures} of {units.counted(result.trials, 'trial')}"
            click.echo(f"{result.problem}: {count} failed; the first, {result.reason}", err=True)
    for machine, found in groupby(results, lambda result: result.machine):
        parts = [part for result in found for part in result.parts or [result]]
        click.echo(units.machine_name(machine))
        _summarize(parts)
        click.echo(outcome(parts))
    if not results or any(result.config is None for result in results):
        raise SystemExit(1)


def _summarize(results: "list[Result]") -> None:
    lines: list[Sequence[object]] = []
    before = after = 0.0
    for result in results:
        default = (result.seconds or 0) * (result.speedup or 0)
        before += result.weight * default
        after += result.weight * (result.seconds or 0)
        times = units.duration(default or None), units.duration(result.seconds)
        reached = units.ratio(result.speedup), units.share(result.share, result.limit)
        lines.append(
            (f"{round(result.weight, 2):g}", result.trials, *times, *reached, result.problem)
        )
    if len(results) > 1 and after:
        trials = sum(result.trials for result in results)
        times = units.duration(before), units.duration(after)
        lines.append(("", trials, *times, units.ratio(before / after), "", "total, by weight"))
    output.table(("weight", "trials", "default", "best", "speed-up", "share", "problem"), lines)
