"""`tilewright list`."""

from collections.abc import Sequence

import click

from tilewright.cli import options, output


@options.command_over_problems("list")
@options.as_json
@options.strict
def command(problems: Sequence[str], as_json: bool, strict: bool) -> None:
    """Expand the problems to their texts, one a line, which make a workload file."""
    from tilewright.cli.selection import Selection
    from tilewright.problems.ranges import sampled

    for problem, weight in Selection.read(problems, by_key=False).announce(strict).items():
        if as_json:
            output.json_line(
                problem=problem.key,
                text=problem.text,
                weight=weight,
                operations=sampled(problem).operations,
            )
        else:
            click.echo(problem.text)
