"""The token that gives a problem's sizes: `2x3:3x4`, or `mb2ic16ih7`."""

import re
from collections.abc import Collection, Mapping

from tilewright.problems import values
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.sizes import Size
from tilewright.problems.tensor import Shape

_PAIR = re.compile(rf"([a-z]+)({values.SIZE}(?:\.[0-9]*)?(?:e[-+]?[0-9]{{1,2}})?)_?")
_MAY_VARY = ("mb", "t", "id", "ih", "iw", "od", "oh", "ow")


def split_name(token: str) -> tuple[str, str]:
    """The sizes, and the name that follows the first `n` after them."""
    match = re.fullmatch(r"((?:[^n{]|\{[^{}]*\})*(?<=[0-9}]))_?n(.*)", token)
    return (match[1], match[2].strip('"')) if match else (token, "")


def shapes(text: str, count: int | None, form: str) -> list[Shape]:
    """`count` shapes, or any number. The first sets the rank; others get trailing 1s."""
    found = [values.dims(part) for part in text.split(":")]
    if count is not None and len(found) != count:
        raise InputError(f"expected {form}, but found {len(found)} tensors")
    rank = len(found[0])
    if any(len(shape) > rank for shape in found):
        raise InputError("no tensor may have more dimensions than the first; write leading 1s")
    return [shape + (1,) * (rank - len(shape)) for shape in found]


def broadcast(first: Shape, second: Shape) -> Shape | None:
    """The shape that both stretch to, or None."""
    if any(a != b and 1 not in (a, b) for a, b in zip(first, second, strict=True)):
        return None
    return tuple(b if a == 1 else a for a, b in zip(first, second, strict=True))


def pairs(text: str, keys: Collection[str]) -> dict[str, str]:
    """The values of a descriptor such as `mb2ic16`. The last duplicate wins."""
    found, position = {}, 0
    while position < len(text):
        match = _PAIR.match(text, position)
        if not match or match[1] not in keys:
            raise InputError(
                f"cannot read {values.quote(text[position:])}: "
                f"expected one of {' '.join(keys)}, then a number"
            )
        found[match[1]], position = match[2], match.end()
    return found


def size(found: Mapping[str, str], key: str, default: int | None = None, least: int = 1) -> int:
    if key not in found:
        if default is None:
            raise InputError(f"{key} is missing")
        return default
    with values.context(key):
        value = values.size(found[key], least)
    if isinstance(value, Size) and key not in _MAY_VARY:
        raise UnsupportedError(
            f"{key} must be a number, not {value}: only a batch, a sequence or an image's sides "
            "may be known only at run time"
        )
    return value


def axes(present: Collection[str]) -> str:
    """For each spatial dimension, the axis to read it from: a lone d or h stands for the rest."""
    written = "".join(axis for axis in "dhw" if axis in present)
    if written in ("dh", "dw"):
        raise InputError(f"axes {' and '.join(written)} are given: write d alone, or d, h and w")
    return {"d": "ddd", "h": "hh"}.get(written, written)


def image(found: Mapping[str, str]) -> Shape:
    """The shape mb x ic x id x ih x iw, with as many spatial dimensions as are written."""
    present = [axis for axis in "dhw" if size(found, "i" + axis, 0, least=0)]
    spatial = (size(found, "i" + axis) for axis in axes(present))
    return (size(found, "mb", 2, least=0), size(found, "ic"), *spatial)


def spatial_text(**per_axis: Shape) -> str:
    """`ih7kh3iw9kw3` from i=(7, 9) and k=(3, 3); just `ih7kh3` if the axes are alike."""
    rows = list(zip(*per_axis.values(), strict=True))
    names = "dhw"[3 - len(rows) :]
    return "".join(
        f"{key}{axis}{value}"
        for axis, row in zip(names, rows[:1] if len(set(rows)) == 1 else rows, strict=False)
        for key, value in zip(per_axis, row, strict=True)
    )


def image_text(shape: Shape) -> str:
    return f"mb{shape[0]}ic{shape[1]}{spatial_text(i=shape[2:])}"
