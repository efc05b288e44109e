"""Proving that each read of an expression lies within its tensor, wherever it is evaluated."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from tvm import tirx

from tilewright.dsl.expr import (
    Expr,
    Tensor,
    Var,
    as_read,
    constant_of,
    is_call,
    reads_in,
    shape_of,
    simplify,
    size_in,
    sized_stride_of,
    substitute,
)
from tilewright.dsl.expr.intervals import Term, Terms, operands_of, spans_of
from tilewright.problems.sizes import Size, larger, least, smaller

_MOST_BOXES = 1 << 21


def stray_read(value: Expr, extents: Mapping[Var, int], terms: Terms) -> str | None:
    """A description of the first read that may leave its tensor, and of what to do."""
    ranges = spans_of(extents)
    for tensor, at, conditions in _reads(value, ()):
        guards = [part for c, holds in conditions for part in _parts(terms.of(c, ranges), holds)]
        for dim, (position, size) in enumerate(zip(at, shape_of(tensor), strict=True)):
            index = terms.of(position, ranges)
            if _search(index, least(size), guards, whole=index) is None:
                continue
            if not reads_in(position) and _is_inside(position, size, extents, conditions):
                continue
            if (how := _search(index, least(size), guards)) is not None:
                return f"may read past dimension {dim} of {tensor.name}, of size {size}: {how}"
    return None


Conditions = tuple[tuple[Expr, bool], ...]


def _is_inside(position: Expr, size: int, extents: Mapping[Var, int], known: Conditions) -> bool:
    """By algebra, which unlike intervals can compare an index with a size that varies."""
    low, high = _ends(position, extents) or (-1, 0)
    if least(low) >= 0 and least(size - 1 - high) >= 0:
        return True
    inside = tirx.all(position >= 0, position < size)
    for condition, holds in known if isinstance(size, Size) else ():
        if not reads_in(condition):
            inside = tirx.if_then_else(
                condition, *(inside, tirx.const(True))[:: 1 if holds else -1]
            )
    return constant_of(simplify(inside, extents)) == 1


def _ends(position: Expr, extents: Mapping[Var, int]) -> tuple[int, int] | None:
    """The least and greatest value of an index that is linear in the variables."""
    low = high = size_in(simplify(substitute(position, dict.fromkeys(extents, 0))))
    for var, extent in extents.items():
        if low is None or high is None or (stride := sized_stride_of(position, var)) is None:
            return None
        low += smaller(stride, 0) * (extent - 1)
        high += larger(stride, 0) * (extent - 1)
    return None if low is None or high is None else (low, high)


def _reads(value: Expr, known: Conditions) -> Iterator[tuple[Tensor, list[Expr], Conditions]]:
    """Each read, with the conditions that are known to hold, or to fail, when it is made."""
    for position, operand in enumerate(operands := operands_of(value)):
        guarded = position and is_call(value, "if_then_else")
        yield from _reads(operand, (*known, (operands[0], position == 1)) if guarded else known)
    if found := as_read(value):
        yield *found, known


def _parts(condition: Term, holds: bool) -> list[Term]:
    """Conditions that all hold."""
    if condition.kind == "Not":
        return _parts(condition.operands[0], not holds)
    if condition.kind == ("And" if holds else "Or"):
        return [part for operand in condition.operands for part in _parts(operand, holds)]
    return [condition if holds else Term("Not", (condition,))]


def _search(
    index: Term, size: int, guards: Sequence[Term], whole: Term | None = None
) -> str | None:
    """Halve boxes of the leaves' values until each is guarded or in range, or one has a stray."""
    if any(not guard.interval()[1] for guard in guards):
        return None
    leaves = dict.fromkeys(index.leaves(whole))
    for guard in [*guards] * len(guards):
        if leaves.keys() & guard.leaves(whole):
            leaves |= dict.fromkeys(guard.leaves(whole))
    boxes = np.array([leaf.interval() for leaf in leaves], float).reshape(len(leaves), 2, 1)

    def strays(boxes: np.ndarray) -> np.ndarray:
        box = {leaf: (low, high) for leaf, (low, high) in zip(leaves, boxes, strict=True)}
        low, high = index.interval(box)
        found = np.ones(boxes.shape[2], bool) & ~((low >= 0) & (high < size))
        for guard in guards:
            found &= guard.interval(box)[1] > 0
        return np.asarray(found)

    budget = _MOST_BOXES // 256 if whole else _MOST_BOXES
    while (boxes := boxes[..., strays(boxes)]).shape[2]:
        for corners in (boxes[:, [0, 0]], boxes[:, [1, 1]]):
            if (found := strays(corners)).any():
                point = dict(zip(leaves, corners[:, 0, found.argmax()], strict=True))
                return _example(index, point)
        if (budget := budget - boxes.shape[2] - 16) < 0:
            return "its index cannot be shown to be in range; guard that index with where()"
        widest, each = (boxes[:, 1] - boxes[:, 0]).argmax(0), np.arange(boxes.shape[2])
        lower, upper, middle = boxes.copy(), boxes, boxes[widest, :, each].sum(1) // 2
        lower[widest, 1, each], upper[widest, 0, each] = middle, middle + 1
        boxes = np.concatenate([lower, upper], axis=2)
    return None


def _example(index: Term, point: Mapping[Term, float]) -> str:
    if index.kind == "cast(...)":
        return "an index must be an integer; use // in place of /, and an integer tensor"
    position = index.interval({leaf: (value, value) for leaf, value in point.items()})[0]
    values = ", ".join(f"{leaf.kind} = {value:.0f}" for leaf, value in point.items())
    advice = "check the shapes, or guard the read with where()"
    if any(leaf.operands for leaf in point):
        advice = "keep an index that is data in range, by % or by a where() on both its ends"
    elif position < 0:
        advice = f"it does not count from the end; {advice}"
    return f"the index is {position:.0f}{values and f' where {values}'}; {advice}"
