"""Inverting the indices of a read: at which steps of some loops is a given element read?

    x[2 * i + k]  is  x[s]      for every k, where i = (s - k) // 2 divides evenly and is in range

What cannot be solved for, such as an index that is data, remains as a condition.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import tvm_ffi
from tvm import ir, tirx

from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Var,
    analyzer_for,
    find,
    index,
    reads_in,
    simplify,
    size_in,
    sized_stride_of,
    substitute,
    type_of,
    variable,
    variables,
)
from tilewright.dsl.expr.indices import Extents
from tilewright.dsl.expr.reads import ends_of
from tilewright.dsl.expr.slopes import choice_in
from tilewright.problems.sizes import Size, generic, greatest, least

_MOST_CASES = 27


@dataclass(frozen=True)
class Inverse:
    """At each step of the `free` variables where the `conditions` hold, the others have `values`.

    Conditions that read data come last.
    """

    values: dict[Var, Expr]
    free: dict[Var, int]
    conditions: list[Expr]


class _Division(NamedTuple):
    whole: Expr
    by: int
    quotient: Expr
    remainder: Expr


def inverses(at: Sequence[Expr], extents: Extents, element: Extents) -> Iterator[Inverse]:
    """The steps at which `at` is the variables of `element`, in cases that do not overlap."""
    cases = list(_cases(list(at), []))
    for positions, tests in cases if len(cases) <= _MOST_CASES else [(list(at), [])]:
        yield _solved(positions, tests, dict(extents), element)


def _cases(at: list[Expr], tests: list[Expr]) -> Iterator[tuple[list[Expr], list[Expr]]]:
    """Indices without choices, such as a clamp to an edge, each with the tests that lead to it."""
    plain = [position for position in at if not reads_in(position)]
    for node in reversed(find(plain, (tirx.Min, tirx.Max, tirx.Select, ir.Call))):
        if not variables(node):
            continue
        if isinstance(node, tirx.Min | tirx.Max):
            test = node.a < node.b if isinstance(node, tirx.Min) else node.a > node.b
            sides = [node.a, node.b]
        elif choice := choice_in(node):
            test, *sides = choice
        else:
            continue
        for holds, side in zip((test, tirx.Not(test)), sides, strict=True):
            yield from _cases(_replaced(at, node, side), [*tests, holds])
        return
    yield at, tests


def _replaced(at: list[Expr], old: Expr, new: Expr) -> list[Expr]:
    def visit(node: Expr, mutator: tvm_ffi.StructuralMutator) -> Expr:
        return new if node.same_as(old) else mutator.default_mutate(node)

    return [
        each if reads_in(each) else tvm_ffi.structural_mutate(each, (type(old), visit))
        for each in at
    ]


def _solved(at: list[Expr], tests: list[Expr], free: dict[Var, int], element: Extents) -> Inverse:
    divisions: list[_Division] = []
    equations: list[tuple[Expr, Expr]] = [
        (position if reads_in(position) else _linear(position, free, divisions), target)
        for position, target in zip(at, element, strict=True)
    ]
    equations += [(d.whole - d.quotient * index(d.by) - d.remainder, index(0)) for d in divisions]
    values: dict[Var, Expr] = {}
    conditions: list[Expr] = []
    for position, target in equations:
        found, needed = _digits(substitute(position, values), target, free)
        values = {var: substitute(value, found) for var, value in values.items()} | found
        conditions = [*substitute(conditions, found), *needed]
        free = {var: extent for var, extent in free.items() if var not in found}
    single = dict.fromkeys((var for var, extent in free.items() if extent == 1), index(0))
    free = {var: extent for var, extent in free.items() if var not in single}
    values = {var: substitute(value, single) for var, value in values.items()} | single
    conditions = substitute([*conditions, *substitute(tests, values)], single)
    analyzer = analyzer_for({**element, **free}, conditions)
    conditions = [each for each in conditions if reads_in(each) or not analyzer.can_prove(each)]
    return Inverse(values, free, sorted(conditions, key=lambda each: bool(reads_in(each))))


def _linear(position: Expr, free: dict[Var, int], divisions: list[_Division]) -> Expr:
    """With new free variables for the quotient and the remainder of each division."""

    def divided(whole: Expr, by: int | None) -> _Division | None:
        if by is None or least(by) < 1 or type_of(whole) != INDEX or not variables(whole):
            return None
        for each in divisions:
            if each.by == by and tvm_ffi.structural_equal(each.whole, whole):
                return each
        low, high = ends_of(whole, free)
        if low is None or high is None:
            return None
        first, last = _quotients(low, high, by)
        quotient, remainder = variable("quotient"), variable("remainder")
        free.update({quotient: last - first + 1, remainder: by})
        divisions.append(_Division(whole, by, quotient + index(first), remainder))
        return divisions[-1]

    def visit(node: "tirx.Binary") -> Expr:
        by = size_in(node.b)
        if isinstance(node, tirx.FloorDiv | tirx.FloorMod) and (parts := divided(node.a, by)):
            return parts.quotient if isinstance(node, tirx.FloorDiv) else parts.remainder
        if isinstance(node, tirx.BitwiseXor) and by == 1 and (parts := divided(node.a, 2)):
            return parts.quotient * 2 + 1 - parts.remainder
        return node

    kinds = (tirx.FloorDiv, tirx.FloorMod, tirx.BitwiseXor)
    return tvm_ffi.structural_map(position, (kinds, visit))


def _quotients(low: int, high: int, by: int) -> tuple[int, int]:
    """Numbers or sizes between which the quotients of a range lie."""
    if not isinstance(by, Size):
        return low // by, high // by
    first = next((-n for n in range(3) if least(low + n * by) >= 0), least(low))
    return first, next((n for n in range(3) if least((n + 1) * by - 1 - high) >= 0), high)


def _digits(position: Expr, target: Expr, free: Extents) -> tuple[dict[Var, Expr], list[Expr]]:
    """Solve an equation for the longest variables that count through it as digits do."""
    strides: dict[Var, int] = {}
    unknown = [] if reads_in(position) else [var for var in free if var in variables(position)]
    for var in sorted(unknown, key=lambda var: -generic(free[var])):
        stride = sized_stride_of(position, var)
        if stride is None or least(stride) <= 0 <= greatest(stride):
            continue
        more = dict(sorted((strides | {var: stride}).items(), key=lambda e: -abs(generic(e[1]))))
        steps = [(_magnitude(stride), free[each]) for each, stride in more.items()]
        if all(least(outer - inner * n) >= 0 for (outer, _), (inner, n) in pairwise(steps)):
            strides = more
    if not strides:
        return {}, [tirx.EQ(position, target)]
    starts = {var: 0 if least(stride) > 0 else free[var] - 1 for var, stride in strides.items()}
    rest = simplify(target - substitute(position, starts))
    values, conditions = {}, [rest >= 0]
    for var, stride in strides.items():
        step = _magnitude(stride)
        digit, rest = (rest, index(0)) if step == 1 else (rest // index(step), rest % index(step))
        values[var] = digit if least(stride) > 0 else index(starts[var]) - digit
        conditions.append(digit < index(free[var]))
    return values, [*conditions, tirx.EQ(rest, index(0))]


def _magnitude(stride: int) -> int:
    return stride if least(stride) > 0 else -stride
