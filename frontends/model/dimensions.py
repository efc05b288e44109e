"""Matching the ranges that a user gives to a model's dynamic dimensions."""

import re
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral

from tilewright.problems import sizes
from tilewright.problems.errors import InputError

GivenSizes = Mapping[str, int | Sequence[int]]


def matched(
    dimensions: Mapping[str, Sequence[str]], given: GivenSizes, named: Callable[[str], str]
) -> dict[str, int]:
    """The number or size for each dimension that is given. `named` makes a name for a size.

    A dimension goes by its name, by the places that are listed for it, such as `input_ids.1`, or
    by a word of its name that no other has.
    """
    if not isinstance(given, Mapping):
        raise InputError("sizes must map names to ranges, as in {'batch': (1, 8)}")
    found: dict[str, int] = {}
    for key, value in given.items():
        exact = [name for name, places in dimensions.items() if key in (name, *places)]
        left = (name for name in dimensions if name not in given)
        meant = exact or [name for name in left if key in re.findall("[A-Za-z]+", name)]
        if len(meant) != 1:
            listed = described(dimensions) if dimensions else "none"
            fault = "could be several" if meant else "is none"
            raise InputError(f"the size {key!r} {fault} of the dynamic dimensions: {listed}")
        if meant[0] in found:
            raise InputError(f"the dimension {meant[0]!r} is given twice")
        found[meant[0]] = _size(key, value, named)
    return found


def require_all(dimensions: Mapping[str, Sequence[str]], found: Mapping[str, int]) -> None:
    if missing := {name: places for name, places in dimensions.items() if name not in found}:
        name = next(iter(missing))
        raise InputError(
            f"no range is given for {described(missing)}; give each one, as in "
            f"sizes={{{name!r}: (1, 8)}} or --size {name}=1:8"
        )


def described(dimensions: Mapping[str, Sequence[str]]) -> str:
    return ", ".join(
        repr(name) + f" ({places[0]})" * (name != places[0]) for name, places in dimensions.items()
    )


def _size(key: str, value: object, named: Callable[[str], str]) -> int:
    match value:
        case sizes.Size():
            return value
        case Integral():
            return _size(key, (value, value), named)
        case [Integral() as low, Integral() as high] if int(high) > 0:
            return int(low) if low == high else sizes.Size(named(key), int(low), int(high))
    raise InputError(f"the size {key!r} is {value!r}; give a range such as (1, 8), or one number")
