"""Format tags and strides, to layouts and back.

Layouts that place every element alike are made equal here, so that they share a key: the
position of a dimension of size 1, and dense strides in place of a tag, make no difference.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from math import prod

from tilewright.problems import values
from tilewright.problems.errors import ConflictError, InputError
from tilewright.problems.sizes import generic, least
from tilewright.problems.tensor import Layout, Shape, TensorSpec

_LETTERS = "abcdefghijkl"
_ALIASES = ("ncdhw", "goidhw", "tnc", "ldnc", "ldigo")
_TAG = re.compile(r"([a-zA-Z]+)((?:[1-9][0-9]{0,5}[a-z])*)")

Blocks = tuple[tuple[int, int], ...]


@lru_cache(maxsize=4096)
def layout(tag: str, shape: Shape) -> Layout:
    """The layout that a tag other than `any` gives to `shape`."""
    order, blocks = _read(tag, len(shape))
    return _dense(shape, order, blocks)


def strided(text: str, shape: Shape) -> Layout:
    """The layout with the strides `AxBx...`, which may leave gaps but not overlap."""
    strides = values.dims(text)
    if len(strides) != len(shape):
        raise ConflictError(f"{values.dims_text(shape)} needs {len(shape)} strides, not {text}")
    order = sorted(range(len(shape)), key=lambda dim: -generic(strides[dim]))
    extent, has_gaps = 1, False
    for dim in reversed(order):
        if shape[dim] != 1 and 0 not in shape:
            if least(strides[dim] - extent) < 0:
                raise ConflictError(f"strides {text} overlap on {values.dims_text(shape)}")
            has_gaps |= strides[dim] != extent
            extent = strides[dim] * shape[dim]
    return Layout(strides) if has_gaps else _dense(shape, order, ())


def tag_of(spec: TensorSpec) -> str | None:
    """The tag of a tensor, or None if only strides can describe it."""
    order, blocks = spec.order, spec.layout.blocks
    if Layout.dense(spec.shape, order, blocks) != spec.layout:
        return None
    return write(order, blocks)


def write(order: Sequence[int], blocks: Blocks = ()) -> str:
    blocked = {dim for dim, _ in blocks}
    outer = "".join(_LETTERS[d].upper() if d in blocked else _LETTERS[d] for d in order)
    return outer + "".join(f"{size}{_LETTERS[dim]}" for dim, size in blocks)


def like(spec: TensorSpec, shape: Shape) -> Layout:
    """A layout for `shape` in the manner of a tensor. A dimension of size 1 gets no blocks."""
    if shape == spec.shape and tag_of(spec):
        return spec.layout
    blocks = tuple((dim, size) for dim, size in spec.layout.blocks if shape[dim] != 1)
    return _dense(shape, spec.order, blocks)


def plain_tag_of(spec: TensorSpec) -> str:
    """The tag with a tensor's order of dimensions, but no blocks or gaps."""
    return "axb" if spec.layout.blocks else write(spec.order)


def _dense(shape: Shape, order: Sequence[int], blocks: Blocks) -> Layout:
    rank = len(shape)
    long = {d for d in range(rank) if generic(shape[d]) > prod(s for dim, s in blocks if dim == d)}
    wanted = [dim for dim in order if dim in long]
    if wanted != sorted(wanted):
        channels_last = [0, *range(2, rank), 1]
        if wanted == [dim for dim in channels_last if dim in long]:
            return Layout.dense(shape, channels_last, blocks)
    rest = iter(wanted)
    return Layout.dense(shape, [next(rest) if d in long else d for d in range(rank)], blocks)


def _read(tag: str, rank: int) -> tuple[list[int], Blocks]:
    match = _TAG.fullmatch(_in_letters(tag))
    if not match or not set(match[1].lower()) <= set(_LETTERS + "x"):
        raise InputError(f"{values.quote(tag)} is not a format tag such as abx, nhwc or aBcd16b")
    outer = match[1]
    if "x" in outer:
        last = max((_LETTERS.index(c) for c in outer.lower() if c != "x"), default=0)
        outer = outer.replace("x", _LETTERS[max(2, last + 1) :]) if outer != "x" else "a"
    inner = re.findall(r"([0-9]+)([a-z])", match[2])
    if {c.lower() for c in outer if c.isupper()} != {letter for _, letter in inner}:
        raise InputError(f"in the tag {tag}, capitals and blocks must name the same dimensions")
    if len(set(outer.lower())) != len(outer):
        raise InputError(f"the tag {tag} names a dimension twice")
    order = [dim for dim in map(_LETTERS.index, outer.lower()) if dim < rank]
    if len(order) != rank:
        raise ConflictError(f"the tag {tag} does not name all {rank} dimensions")
    blocks = ((_LETTERS.index(letter), int(size)) for size, letter in inner)
    return order, tuple((dim, size) for dim, size in blocks if dim < rank and size > 1)


def _in_letters(tag: str) -> str:
    """Turns an alias such as nChw16c into aBcd16b."""
    used = {c for c in tag.lower() if c.isalpha()}
    if "a" not in used:
        for family in _ALIASES:
            if used <= set(family):
                old = "".join(c for c in family if c in used)
                new = _LETTERS[: len(old)]
                return tag.translate(str.maketrans(old + old.upper(), new + new.upper()))
    return tag
