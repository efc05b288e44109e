"""The smallest pieces of benchdnn's syntax: numbers, words, types and dimensions."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Final

from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.tensor import Shape

MAX_RANK = 12
RUNTIME: Final = "runtime"
"""Written in place of a number that every call must give."""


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
    if not re.fullmatch(r"[0-9]{1,18}(x[0-9]{1,18})*", text):
        raise InputError(f"{quote(text)} is not a list of sizes such as 2x3x4")
    if text.count("x") >= MAX_RANK:
        raise InputError(f"{quote(text)} has more than {MAX_RANK} dimensions")
    return tuple(map(int, text.split("x")))


def dims_text(*shapes: Iterable[int]) -> str:
    return ":".join("x".join(map(str, shape)) for shape in shapes)


def fields(text: str, count: int, form: str, separator: str = ":") -> list[str]:
    """Exactly `count` fields, the missing ones empty. `form` shows what is accepted."""
    parts = text.split(separator)
    if len(parts) > count:
        raise InputError(f"{quote(text)} has too many fields; the form is {form}")
    return parts + [""] * (count - len(parts))


def entries(text: str) -> list[str]:
    """The `+`-joined entries of an attribute. The sign in `1e+3` joins nothing."""
    return re.split(r"(?<![0-9][eE])\+", text) if text else []
