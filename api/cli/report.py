"""`tilewright report`."""

from pathlib import Path

import click

from tilewright.cli import options


@click.command("report")
@options.db
@click.option(
    "-o",
    "--output",
    "path",
    type=options.FILE,
    default="report.html",
    show_default=True,
    help="The page to write.",
)
def command(db: Path, path: Path) -> None:
    """Write one self-contained HTML page about a database."""
    from tilewright.deploy.database.records import Records
    from tilewright.deploy.files import descriptor_of, write_whole
    from tilewright.tuner.report.page import page

    with Records(db) as records:
        write_whole(path, [page(records)], source=db)
    click.echo(f"wrote {path}", err=descriptor_of(path) is not None)
