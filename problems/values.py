"""The smallest pieces of benchdnn's syntax: numbers, words, types and dimensions."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Final

from tilewright.problems import sizes
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.tensor import Shape

MAX_RANK = 12
RUNTIME: Final = "runtime"
"""Written in place of a number that every call must give."""
SIZE = r"(?:[0-9]{1,18}|\{[^{}]{1,200}\})"
"""A number, or between braces a size that is known only at run time."""

_ranges: ContextVar[Mapping[str, sizes.Range]] = ContextVar("ranges")


@contextmanager
def declaring(ranges: Mapping[str, sizes.Range]) -> Iterator[None]:
    """Within it, sizes may have these names too."""
    token = _ranges.set({**_ranges.get({}), **ranges})
    try:
        yield
    finally:
        _ranges.reset(token)


@contextmanager
def context(where: str) -> Iterator[None]:
    """Puts `where` before the message of an InputError, which keeps its class."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{where}: {error}" if where else str(error)) from None


def quote(text: str) -> str:
    """The user's text as a message shows it: escaped, and cut if it is very long."""
    return repr(text if len(text) <= 120 else text[:120] + "...")


def integer(text: str, least: int = 0) -> int:
    if not re.fullmatch(r"-?[0-9]{1,18}", text) or int(text) < least:
        raise InputError(f"{quote(text)} is not a whole number of at least {least}")
    return int(text)


def size(text: str, least: int = 0) -> int:
    """A whole number, or a size between braces."""
    if not text.startswith("{"):
        return integer(text, least)
    found = sizes.read(text, _ranges.get({}))
    if sizes.least(found) < least:
        raise InputError(f"{text} can be {sizes.least(found)}, and must be at least {least}")
    return found


def real(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if math.isnan(value):
        raise InputError(f"{quote(text)} is not a number")
    return value


def real_or_runtime(text: str) -> float | None:
    return None if text.lower() == RUNTIME else real(text)


def real_text(value: float | None) -> str:
    """The shortest exact spelling, without the `+` that would end an attribute's entry."""
    if value is None:
        return RUNTIME
    return repr(float(value) + 0.0).removesuffix(".0").replace("e+", "e")


def word(text: str, choices: Collection[str]) -> str:
    """One of the lower-case `choices`, written in any case."""
    if text.lower() not in choices:
        raise InputError(f"{quote(text)} is not one of {', '.join(choices)}")
    return text.lower()


def boolean(text: str) -> bool:
    return word(text, ("true", "false", "1", "0")) in ("true", "1")


def dtype(text: str) -> DType:
    if text == "boolean":
        raise UnsupportedError("the type boolean is not supported; use u8")
    try:
        return DType(text)
    except ValueError:
        raise InputError(f"{quote(text)} is not a data type: {', '.join(DType)}") from None


def dims(text: str) -> Shape:
    if not re.fullmatch(f"{SIZE}(x{SIZE})*", text):
        raise InputError(f"{quote(text)} is not a list of sizes such as 2x3x4")
    if len(written := re.findall(SIZE, text)) > MAX_RANK:
        raise InputError(f"{quote(text)} has more than {MAX_RANK} dimensions")
    return tuple(map(size, written))


def dims_text(*shapes: Iterable[int]) -> str:
    return ":".join("x".join(map(str, shape)) for shape in shapes)


def size_option(*shapes: Iterable[object]) -> str:
    """The option that declares the sizes in some shapes, or nothing if all are numbers."""
    ranges = sizes.ranges_in(size for shape in shapes for size in shape)
    return f"--size={sizes.declaration(ranges)}" if ranges else ""


def fields(text: str, count: int, form: str, separator: str = ":") -> list[str]:
    """Exactly `count` fields, the missing ones empty. `form` shows what is accepted."""
    parts = text.split(separator)
    if len(parts) > count:
        raise InputError(f"{quote(text)} has too many fields; the form is {form}")
    return parts + [""] * (count - len(parts))


def entries(text: str) -> list[str]:
    """The `+`-joined entries of an attribute. The sign in `1e+3` joins nothing."""
    return re.split(r"(?<![0-9][eE])\+", text) if text else []
