"""`tilewright query`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tilewright.cli import options, output
from tilewright.tuner.report import units

if TYPE_CHECKING:
    from tilewright.deploy.lookup import Match


@options.command_over_problems("query")
@options.db
@options.target
@click.option("--machine", metavar="M", help="A processor model, as `db list` names it.")
@options.threads
@options.rows
@options.objective
@options.as_json
@click.option("--strict", is_flag=True, help="Accept only exact matches and supported problems.")
def command(
    problems: Sequence[str],
    db: Path,
    target: str,
    machine: str | None,
    threads: int | None,
    rows: tuple[int, int] | None,
    objective: str | None,
    as_json: bool,
    strict: bool,
) -> None:
    """Look up each problem's config: exact, nearest or none. Exits 1 if any is none."""
    from tilewright.cli.selection import Selection
    from tilewright.deploy.lookup import query
    from tilewright.targets import host

    selection, failed = Selection.read(problems, rows, target=target, whole_models=True), False
    if machine is None:
        selection.keep_supported(host.resolve(target, threads, runnable=False))
    for problem in selection.announce(strict):
        match = query(
            db,
            problem,
            target=target,
            machine=machine,
            threads=threads,
            strict=strict,
            objective=objective,
        )
        failed |= match.kind == "none"
        (_print_json if as_json else _print_text)(match)
    if failed:
        raise SystemExit(1)


def _print_json(match: "Match") -> None:
    machine = match.machine
    output.json_line(
        problem=match.problem,
        kind=match.kind,
        config=match.config,
        seconds=match.seconds,
        machine=machine and machine.model,
        target=machine and machine.target.name,
        threads=machine and machine.threads,
        objective=match.objective and str(match.objective),
        source=match.source,
        reason=match.reason,
        at=match.at,
        parts=[
            {
                "at": dict(each.part.at),
                "limits": each.part.limits,
                "config": dict(each.config),
                "seconds": each.trial and each.trial.seconds,
            }
            for each in match.parts
        ],
    )


def _print_text(match: "Match") -> None:
    from tilewright.problems.ranges import point_text

    click.echo(f"{match.kind:7} {match.problem}{f' ({match.reason})' if match.reason else ''}")
    if match.machine:
        origin = units.duration(match.seconds) if match.seconds else f"from {match.source}"
        origin += f" on {units.machine_name(match.machine)}, cache {match.objective or 'mixed'}"
        if match.rivals:
            origin += f" (another config won under {', '.join(map(str, match.rivals))})"
        for each in match.parts:
            time = units.duration(each.trial.seconds) if each.trial else "not measured"
            click.echo(f"        at {point_text(each.part.at)}, {time}: {each.config}")
        click.echo(f"        {match.config}\n" * (not match.parts) + f"        {origin}")
