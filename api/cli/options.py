"""The options that several commands share."""

import re
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import click

from tilewright.targets.target import target_names

DEFAULT_DATABASE = Path("tuning.db")


def command_over_problems(name: str) -> Callable[[Callable[..., None]], click.Command]:
    """A command that takes whatever is not one of its own options as PROBLEMS."""
    problems = click.argument(
        "problems", nargs=-1, required=True, type=click.UNPROCESSED, callback=_no_misspelt_option
    )
    command = click.command(name, context_settings={"ignore_unknown_options": True})
    return lambda f: command(problems(operators(size(quantize(calibration(cache(last(f))))))))


def _for_selection(context: click.Context, parameter: click.Parameter, value: object) -> None:
    context.meta[str(parameter.name)] = value


def _load_operators(_: click.Context, __: click.Parameter, files: tuple[Path, ...]) -> None:
    for file in files:
        from tilewright.problems.custom import load

        load(file)


def _no_misspelt_option(
    context: click.Context, _: click.Parameter, words: tuple[str, ...]
) -> tuple[str, ...]:
    """A benchdnn option has an `=`, so a bare one that is nearly ours was meant to be ours."""
    ours = [name for option in context.command.params for name in option.opts]
    for word in words:
        if (
            word.startswith("--")
            and "=" not in word
            and (close := get_close_matches(word, ours, 1, 0.8))
        ):
            raise click.NoSuchOption(word, possibilities=close, ctx=context)
    return words


def _rows(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"([0-9]{1,12}):([0-9]{1,12})", text)):
        raise click.BadParameter(f"{text!r} is not a range such as 1:2048")
    return int(found[1]), int(found[2])


def _cores(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, ...]:
    cores: list[int] = []
    for part in () if text is None else text.split(","):
        found = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", part.strip())
        if not found or not (span := range(int(found[1]), int(found[2] or found[1]) + 1)):
            raise click.BadParameter(f"{text!r} is not a list of cores such as 0-7,16-23")
        cores += span
    return tuple(sorted(set(cores)))


def _existing_default(_: click.Context, __: click.Parameter, path: Path | None) -> Path | None:
    return DEFAULT_DATABASE if path is None and DEFAULT_DATABASE.exists() else path


FILE: Any = click.Path(dir_okay=False, readable=False, path_type=Path)

db = click.option(
    "--db", type=FILE, default=DEFAULT_DATABASE, show_default=True, help="The tuning database."
)
operators = click.option(
    "--operators",
    type=FILE,
    multiple=True,
    expose_value=False,
    callback=_load_operators,
    help="Run this Python file first, for the operators that it declares.",
)
size = click.option(
    "--size",
    multiple=True,
    metavar="NAME=LOW:HIGH",
    expose_value=False,
    callback=_for_selection,
    help="The range of a model's dimension, or of {NAME} in problems; may be repeated.",
)
quantize = click.option(
    "--quantize",
    type=click.Choice(["int8", "int4"]),
    expose_value=False,
    callback=_for_selection,
    help="Quantize a model's weights.",
)
calibration = click.option(
    "--calibration",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE.npz",
    multiple=True,
    expose_value=False,
    callback=_for_selection,
    help="With --quantize, a sample request that fixes convolutions' scales; may be repeated.",
)
cache = click.option(
    "--cache",
    type=int,
    metavar="TOKENS",
    expose_value=False,
    callback=_for_selection,
    help="Keep a decoder's past keys and values as state, with room for so many tokens.",
)
last = click.option(
    "--last-token",
    is_flag=True,
    expose_value=False,
    callback=_for_selection,
    help="With --cache, give outputs for the last token of each call alone.",
)
db_if_any = click.option(
    "--db",
    type=FILE,
    callback=_existing_default,
    help=f"The tuning database.  [default: {DEFAULT_DATABASE}, if it exists]",
)
target = click.option(
    "--target",
    default="host",
    metavar="T",
    help=f"One of {target_names()}.  [default: host]",
)
threads = click.option(
    "--threads", type=int, metavar="N", help="Threads of a kernel.  [default: all cores]"
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print a JSON object a line.")
strict = click.option("--strict", is_flag=True, help="Fail if any problem is unsupported.")
seed = click.option(
    "--seed", type=click.IntRange(0), default=0, metavar="S", help="Seeds every random choice."
)
rows = click.option(
    "--rows", callback=_rows, metavar="FIRST:LAST", help="Give each matmul this range of M."
)
objective = click.option(
    "--objective",
    metavar="O",
    help="Take only records timed so: warm, cold, or such as 'warm x4'.  [default: the latest]",
)
cold_cache = click.option("--cold-cache", is_flag=True, help="Empty the caches before each call.")
instances = click.option(
    "--instances",
    type=click.IntRange(1),
    default=1,
    metavar="N",
    help="Time this many copies at once, each on its own cores.",
)
cores = click.option(
    "--cores", callback=_cores, metavar="LIST", help="Run only on these cores, such as 0-7,16-23."
)
