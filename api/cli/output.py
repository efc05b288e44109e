"""Printing tables and JSON lines."""

import json
from collections.abc import Iterable, Mapping, Sequence

import click


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """The last `left` columns are text, aligned left; those before them are aligned right."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (
            cell.rjust(width) if column < len(header) - left else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        click.echo("  ".join(cells).rstrip())


def json_line(**fields: object) -> None:
    plain = {k: dict(v) if isinstance(v, Mapping) else v for k, v in fields.items()}
    click.echo(json.dumps(plain))
