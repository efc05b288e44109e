"""`tilewright export`."""

from collections.abc import Sequence
from pathlib import Path

import click

from tilewright.cli import options, output
from tilewright.tuner.report import units


@options.command_over_problems("export")
@options.db_if_any
@click.option(
    "--target", "targets", multiple=True, metavar="T", help="A target to carry; may be repeated."
)
@click.option(
    "--machine",
    "machines",
    multiple=True,
    metavar="M",
    help="A processor model whose winners to carry; may be repeated.",
)
@options.threads
@options.rows
@options.objective
@click.option("--name", default="bundle", show_default=True, help="Starts every C symbol.")
@click.option(
    "-o",
    "--output",
    "directory",
    required=True,
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Where to write the bundle.",
)
@options.strict
def command(
    problems: Sequence[str],
    db: Path | None,
    targets: Sequence[str],
    machines: Sequence[str],
    threads: int | None,
    rows: tuple[int, int] | None,
    objective: str | None,
    name: str,
    directory: Path,
    strict: bool,
) -> None:
    """Write the kernels as a library that needs neither TVM nor Python."""
    from tilewright.cli.selection import Selection
    from tilewright.exporter.bundle import export
    from tilewright.targets import host

    first = targets[0] if targets else "host"
    selection = Selection.read(problems, rows, by_key=False, target=first, whole_models=True)
    selection.keep_supported(
        *(host.resolve(t, threads, runnable=False) for t in targets or ["host"])
    )
    chosen = [selection.models.get(problem, problem) for problem in selection.announce(strict)]
    kernels = export(
        chosen,
        directory,
        db=db,
        targets=targets,
        machines=machines,
        threads=threads,
        name=name,
        objective=objective,
    )
    lines = (
        (units.duration(k.seconds), k.match, k.objective or "-", k.target, k.problem)
        for k in kernels
    )
    output.table(("time", "config", "cache", "target", "problem"), lines, left=4)
    click.echo(f"wrote {units.counted(len(kernels), 'kernel')} to {directory}")
    if untuned := sum(kernel.match == "default" for kernel in kernels):
        click.echo(f"no record for {untuned} of them: used the default config", err=True)
