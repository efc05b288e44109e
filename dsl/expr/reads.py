"""Proving that each read of an expression lies within its tensor, wherever it is evaluated."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import add, floordiv, mul, sub

import numpy as np
import tvm_ffi
from tvm import tirx

from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Mutator,
    Tensor,
    Var,
    analyzer_for,
    as_read,
    constant_of,
    element,
    expect,
    find,
    index,
    is_argument,
    is_binary,
    is_call,
    is_reduction,
    read,
    reads_in,
    shape_of,
    simplify,
    size_in,
    sized_stride_of,
    substitute,
    type_of,
)
from tilewright.dsl.expr.indices import Extents, divisions, variables_for
from tilewright.dsl.expr.intervals import Term, Terms, operands_of, spans_of
from tilewright.problems.sizes import Size, greatest, larger, least, smaller

_MOST_BOXES, _MOST_CASES = 1 << 21, 16


def stray_read(value: Expr, extents: Extents, terms: Terms) -> str | None:
    """A description of the first read that may leave its tensor, and of what to do."""
    ranges = spans_of(extents)
    for tensor, at, conditions in _reads(value, ()):
        guards = [part for c, holds in conditions for part in _parts(terms.of(c, ranges), holds)]
        for dim, (position, size) in enumerate(zip(at, shape_of(tensor), strict=True)):
            term = terms.of(position, ranges)
            if clamped(position, size) is not None and least(size) > 0:
                continue
            if _search(term, least(size), guards, whole=term) is None:
                continue
            if _is_inside(position, size, extents, conditions):
                continue
            if (how := _search(term, least(size), guards)) is not None:
                return f"may read past dimension {dim} of {tensor.name}, of size {size}: {how}"
    return None


Conditions = tuple[tuple[Expr, bool], ...]


def clamped(position: Expr, size: int) -> Expr | None:
    """The index that `take` was given, if this is one that it has clamped to a size."""
    if isinstance(position, tirx.Min) and isinstance(raised := position.a, tirx.Max):
        return raised.a if (size_in(raised.b), size_in(position.b)) == (0, size - 1) else None
    return None


def unclamped(tensor: Tensor, at: Sequence[Expr], extents: Extents, terms: Terms) -> Expr:
    """A read without the clamps that can change nothing."""

    def bare(position: Expr, size: int) -> Expr:
        if (given := clamped(position, size)) is None:
            return position
        low, high = terms.of(given, spans_of(extents)).interval()
        is_inside = 0 <= low <= high < least(size) or is_within(given, size, extents)
        return given if is_inside else position

    return read(tensor, *map(bare, at, shape_of(tensor)))


def _is_inside(position: Expr, size: int, extents: Extents, known: Conditions) -> bool:
    """By algebra, which unlike intervals can compare an index with a size that varies."""
    if is_within(position, size, extents):
        return True
    if reads_in(position):
        return False
    known = tuple((test, holds) for test, holds in known if not reads_in(test))
    margins = [index(0), *(m for test, holds in known for m in _margins(test, holds))]
    lows = (
        (ends_of(simplify(own - m), extents)[0] for m in margins)
        for own in (position, size - 1 - position)
    )
    if all(any(low is not None and least(low) >= 0 for low in each) for each in lows):
        return True
    inside = tirx.all(position >= 0, position < size)
    for condition, holds in known if isinstance(size, Size) else ():
        inside = tirx.if_then_else(condition, *(inside, tirx.const(True))[:: 1 if holds else -1])
    if constant_of(simplify(inside, extents)) == 1:
        return True
    return _is_inside_by_cases(position, size, extents, known)


def _margins(test: Expr, holds: bool) -> list[Expr]:
    """Indices that are not negative where a test holds, or where it fails."""
    if isinstance(test, tirx.Not | tirx.BitwiseNot):
        return _margins(test.a, not holds)
    joined = (tirx.And, tirx.BitwiseAnd) if holds else (tirx.Or, tirx.BitwiseOr)
    if isinstance(test, joined) and is_binary(test):
        return [*_margins(test.a, holds), *_margins(test.b, holds)]
    if not isinstance(test, tirx.LT | tirx.LE | tirx.GT | tirx.GE) or type_of(test.a) != INDEX:
        return []
    gap = test.b - test.a if isinstance(test, tirx.LT | tirx.LE) else test.a - test.b
    gap -= int(isinstance(test, tirx.LT | tirx.GT))
    return [gap if holds else -1 - gap]


def _is_inside_by_cases(position: Expr, size: int, extents: Extents, known: Conditions) -> bool:
    """With `q * by + r` for an index that is divided by a small number, for each `r` in turn."""
    nodes = [position, *(test for test, _ in known)]
    for var, by in [*divisions(nodes, extents), *_masks(nodes, extents)]:
        if by > _MOST_CASES or by < 2:
            continue
        for rest in range(by):
            fewer = {**extents, var: (extents[var] - rest + by - 1) // by}
            moved, *tests = (_in_case(node, var, by, rest, fewer) for node in nodes)
            case = tuple((test, holds) for test, (_, holds) in zip(tests, known, strict=True))
            if any(constant_of(test) == (not holds) for test, holds in case):
                continue
            left = [*divisions([moved, *tests], fewer), *_masks([moved, *tests], fewer)]
            if any(var.same_as(v) for v, _ in left) or not _is_inside(moved, size, fewer, case):
                return False
        return True
    return False


def _masks(nodes: Sequence[Expr], extents: Extents) -> list[tuple[Var, int]]:
    """Each variable whose last bits are flipped, as by `j ^ 1`, and a power of two above those."""
    flips = ((flip.a, constant_of(flip.b) or 0) for flip in find(nodes, tirx.BitwiseXor))
    return [(expect(a, Var), 1 << b.bit_length()) for a, b in flips if a in extents and b > 0]


def _in_case(node: Expr, var: Var, by: int, rest: int, extents: Extents) -> Expr:
    def flipped(flip: tirx.BitwiseXor, mutator: Mutator) -> Expr:
        bits = constant_of(flip.b) or 0
        if var.same_as(flip.a) and 0 < bits < by and by.bit_count() == 1:
            return var - rest + (rest ^ bits)
        return mutator.default_mutate(flip)

    node = tvm_ffi.structural_mutate(node, (tirx.BitwiseXor, flipped))
    return analyzer_for(extents, node).simplify(substitute(node, {var: var * by + rest}))


def is_within(position: Expr, size: int, extents: Extents) -> bool:
    """Whether an index is in bounds whatever the conditions around it."""
    if isinstance(position, tirx.FloorDiv) and least(by := size_in(position.b) or 0) > 0:
        return is_within(position.a, size * by, extents)
    low, high = ends_of(position, extents)
    return low is not None and high is not None and min(least(low), least(size - 1 - high)) >= 0


def ends_of(position: Expr, extents: Extents) -> tuple[int | None, int | None]:
    """Numbers or sizes that an index is never below, and never above, as far as they are known."""
    if (size := size_in(position)) is not None:
        return size, size
    if not reads_in(position) and (ends := _linear_ends(position, extents)):
        return ends
    if isinstance(position, tirx.Cast) and "int" in type_of(position.value):
        low, high = ends_of(position.value, extents)
        fits = low is not None and high is not None and least(low) >= 0 and greatest(high) < 2**31
        is_exact = type_of(position) == INDEX or (fits and type_of(position) == "int32")
        return (low, high) if is_exact else (None, None)
    if (found := as_read(position)) and not (is_argument(found[0]) or is_reduction(found[0])):
        own = variables_for(shape_of(found[0]))
        return ends_of(element(found[0], list(own)), own)
    if not is_binary(position):
        return None, None
    (a, b), (c, d), by = (
        ends_of(position.a, extents),
        ends_of(position.b, extents),
        size_in(position.b),
    )

    def both(function: Callable[[int, int], int], x: int | None, y: int | None) -> int | None:
        return None if x is None or y is None else function(x, y)

    def either(function: Callable[[int, int], int], x: int | None, y: int | None) -> int | None:
        return y if x is None else x if y is None else function(x, y)

    match position:
        case tirx.Add():
            return both(add, a, c), both(add, b, d)
        case tirx.Sub():
            return both(sub, a, d), both(sub, b, c)
        case tirx.Min():
            return both(smaller, a, c), d if by is not None else either(smaller, b, d)
        case tirx.Max():
            return either(larger, a, c), both(larger, b, d)
        case tirx.Mul() if by is not None and least(by) >= 0:
            return both(mul, a, by), both(mul, b, by)
        case tirx.Mul() if a is not None and a == b and least(a) >= 0:
            return both(mul, a, c), both(mul, a, d)
        case tirx.FloorMod() if by is not None and least(by) > 0:
            return 0, by - 1
        case tirx.FloorDiv() if (by := constant_of(position.b) or 0) > 0:
            return both(floordiv, a, by), both(floordiv, b, by)
    return None, None


def _linear_ends(position: Expr, extents: Extents) -> tuple[int, int] | None:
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
        advice = "read at an index that is data by lang.take(), or with a where() on both its ends"
    elif position < 0:
        advice = f"it does not count from the end; {advice}"
    return f"the index is {position:.0f}{values and f' where {values}'}; {advice}"
