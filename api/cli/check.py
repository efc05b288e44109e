"""`tilewright check`."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from tilewright.cli import options, output

if TYPE_CHECKING:
    from tilewright.cli.selection import Selection


@options.command_over_problems("check")
@options.target
@options.threads
@click.option(
    "--sample", type=click.IntRange(1), metavar="N", help="Take N of the problems at random."
)
@click.option(
    "--configs",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Check N random configs beside each default one.",
)
@options.seed
@options.as_json
@options.strict
def command(
    problems: Sequence[str],
    target: str,
    threads: int | None,
    sample: int | None,
    configs: int,
    seed: int,
    as_json: bool,
    strict: bool,
) -> None:
    """Build each problem's kernel and compare its results with the reference."""
    from tqdm import tqdm

    from tilewright.cli.selection import Selection
    from tilewright.problems.errors import UnsupportedError
    from tilewright.targets import host
    from tilewright.tuner.check.verify import verify
    from tilewright.tuner.measure.pool import Failure

    counts: Counter[str] = Counter()

    def tell(status: str, problem: str, reason: str = "", error: float | None = None) -> None:
        counts[status] += 1
        with tqdm.external_write_mode():
            if as_json:
                output.json_line(problem=problem, status=status, error=error, reason=reason)
            else:
                click.echo(f"{status:7} {problem}: {reason or f'error {error:.2g}'}")

    selection = Selection.read(problems, by_key=False, target=target)
    if sample is not None:
        _keep_sample(selection, sample, seed)
    try:
        machine = host.resolve(target, threads)
    except UnsupportedError as reason:
        for problem in list(selection.weights):
            selection.skip(problem, str(reason))
    else:
        selection.keep_supported(machine)
    for each in selection.skipped:
        tell("skipped", each.text, each.reason)
    if chosen := list(selection.weights):
        results = verify(chosen, machine, configs, seed)
        for problem, result in tqdm(results, "checking", len(chosen), leave=False, disable=None):
            if not isinstance(result, Failure):
                tell("passed", problem.text, error=result)
            elif result.status == "unsupported":
                selection.skip(problem, result.reason)
                tell("skipped", problem.text, result.reason)
            else:
                tell("failed", problem.text, result.reason)
    summary = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
    click.echo(summary, err=as_json)
    if counts["failed"]:
        raise SystemExit(1)
    if strict:
        selection.enforce_strict()


def _keep_sample(selection: "Selection", size: int, seed: int) -> None:
    """Unsupported problems are drawn like the rest, so the counts estimate the whole's."""
    everything = [*selection.weights, *selection.skipped]
    drawn = set(random.Random(seed).sample(everything, min(size, len(everything))))
    selection.weights = {p: weight for p, weight in selection.weights.items() if p in drawn}
    selection.skipped = [each for each in selection.skipped if each in drawn]
