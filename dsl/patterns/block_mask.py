"""Whether a mask hides all, some or none of a block of scores, by interval arithmetic.

    i - j < 1024          some:  min(i) - last < 1024     every:  max(i) - first < 1024
    ids[i] == ids[j]      some:  the ranges of ids over the rows and over the keys overlap

The answers are safe for any data: a block that may be mixed is said to be.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from math import isfinite
from typing import Literal, TypeAlias

from tvm import tirx

from tilewright.dsl.expr import (
    Expr,
    Tensor,
    Var,
    as_read,
    called,
    cast,
    clamp,
    constant_of,
    find,
    index,
    is_call,
    reads_in,
    shape_of,
    substitute,
    type_of,
    variable,
    variables,
)
from tilewright.dsl.expr.extremes import extreme_of
from tilewright.dsl.expr.intervals import operands_of
from tilewright.dsl.expr.reductions import Reducer, identity_of
from tilewright.dsl.patterns.matching import same

Side: TypeAlias = Literal["rows", "keys", "pairs"]
_Ends: TypeAlias = tuple[Expr, Expr]
"""The least and greatest value. Of a condition: whether it holds everywhere, and anywhere."""
_LEAST_TABLE_STEP = 64
"""A table with an entry for so many rows and keys is read at a block's corners."""


@dataclass(frozen=True)
class Extreme:
    """`var` stands for the least or the greatest of an integer `value` over a block's rows, its
    keys, or the pairs of those. `reducer` finds that, from the `identity` on."""

    var: Var
    side: Side
    value: Expr
    reducer: Reducer

    @property
    def identity(self) -> Expr:
        """What stands for the value where there is no row or key."""
        return identity_of(self.reducer, type_of(self.value))


@dataclass(frozen=True)
class BlockMask:
    """A query sees a key where the `condition` holds.

    Of a block of rows, and of the keys from `first` to `last`, `some` is false only if it holds
    nowhere, and `every` true only if it holds everywhere. Both are in terms of the `extremes`.
    """

    condition: Expr
    first: Var
    last: Var
    extremes: Sequence[Extreme]
    some: Expr
    every: Expr

    @classmethod
    def of(cls, condition: Expr, rows: Collection[Var], key: Var) -> "BlockMask":
        """`rows` are the variables that differ among a block's rows."""
        analysis = _Analysis(set(rows), key)
        every, some = analysis.ends(condition)
        used = [each for each in analysis.extremes if each.var in variables([some, every])]
        return cls(condition, analysis.first, analysis.last, used, some, every)

    def moved(self, values: Mapping[Var, Expr]) -> "BlockMask":
        """With these values in place of some variables."""
        condition, some, every = substitute([self.condition, self.some, self.every], values)
        extremes = [replace(x, value=substitute(x.value, values)) for x in self.extremes]
        return replace(self, condition=condition, extremes=extremes, some=some, every=every)

    def over(self, side: Side) -> list[Extreme]:
        """The extremes over "rows", "keys" or "pairs"."""
        return [each for each in self.extremes if each.side == side]

    @property
    def state(self) -> Expr:
        """0 for a block that is hidden, 1 for one that needs the mask, and 2 for one in view."""
        return cast(self.some, "int32") + cast(self.every, "int32")


class _NoRuleError(Exception):
    """An enclosing expression has to be evaluated at each position."""


class _Analysis:
    def __init__(self, rows: set[Var], key: Var) -> None:
        self._rows, self._key = rows, key
        self.first, self.last = variable("first"), variable("last")
        self.extremes: list[Extreme] = []

    def ends(self, node: Expr) -> _Ends:
        used, type = variables(node), type_of(node)
        by_row, by_key = bool(used & self._rows), self._key in used
        if node.same_as(self._key):
            return self.first, self.last
        if "float" in type:  # Rules take only floats that are made of integers, and so finite.
            is_finite = isinstance(node, tirx.FloatImm) and isfinite(node.value)
            return (node, node) if is_finite else self._by_rule(node)
        if not by_key:
            return self._evaluated(node, "rows") if by_row else (node, node)
        try:
            return self._by_rule(node)
        except _NoRuleError:
            if by_row and type != "bool":
                raise
            return self._evaluated(node, "pairs" if by_row else "keys")

    def _evaluated(self, node: Expr, side: Side) -> _Ends:
        is_test = type_of(node) == "bool"
        value = cast(node, "int32") if is_test else node
        found = [each for each in self.extremes if same(each.value, value, {})]
        if not found:
            for name, reducer in (("least", tirx.Min), ("greatest", tirx.Max)):
                var = variable(f"{name}{len(self.extremes) // 2}", type_of(value))
                found.append(Extreme(var, side, value, reducer))
            self.extremes += found
        low, high = (each.var for each in found)
        return (low > 0, high > 0) if is_test else (low, high)

    def _by_rule(self, node: Expr) -> _Ends:
        kind, type, operands = (
            called(node) or node.__class__.__name__,
            type_of(node),
            operands_of(node),
        )
        if (found := as_read(node)) and "int" in type and all(map(self._is_coarse, found[1])):
            return self._at_corners(*found)
        if extreme := extreme_of(node):
            kind = extreme.plain.__name__
        elif type == "bool":
            kind = kind.removeprefix("Bitwise")
        if kind == "Cast" and _keeps_order(type_of(operands[0]), type):
            low, high = self.ends(operands[0])
            return cast(low, type), cast(high, type)
        if is_call(node, "if_then_else") and not any(map(reads_in, operands[1:])):
            kind = "Select"
        if kind in ("FloorDiv", "FloorMod") and (constant_of(operands[1]) or 0) <= 0:
            raise _NoRuleError
        if kind not in _RULES or (kind == "Mul" and "float" in type):
            raise _NoRuleError
        if kind != "Select" and kind not in _LOGIC and type_of(operands[0]) == "bool":
            return _RULES[kind](*(self.ends(cast(each, "int32")) for each in operands))
        return _RULES[kind](*map(self.ends, operands))

    def _is_coarse(self, position: Expr) -> bool:
        divisions = find(position, tirx.FloorDiv)
        steps = (d for d in divisions if (constant_of(d.b) or 0) >= _LEAST_TABLE_STEP)
        moving = variables(position) & {*self._rows, self._key}
        return moving <= variables(list(steps)) and not reads_in(position)

    def _at_corners(self, table: Tensor, at: Sequence[Expr]) -> _Ends:
        """Exact while a block spans two entries at most along each dimension."""
        dims = zip(map(self.ends, at), shape_of(table), strict=True)
        ends = [[clamp(x, 0, index(size - 1)) for x in dict.fromkeys(pair)] for pair, size in dims]
        corners, type = [table(*corner) for corner in product(*ends)], str(table.dtype)
        is_near = reduce(tirx.And, (each[-1] - each[0] <= 1 for each in ends))
        low, high = (
            tirx.Select(is_near, reduce(either, corners), identity_of(other, type))
            for either, other in ((tirx.Min, tirx.Max), (tirx.Max, tirx.Min))
        )
        return low, high


def _keeps_order(source: str, result: str) -> bool:
    widening = "bool", "int32", "int64", "float32"
    return source in widening and result in widening[widening.index(source) :]


def _product(a: _Ends, b: _Ends) -> _Ends:
    corners = [x * y for x in dict.fromkeys(a) for y in dict.fromkeys(b)]
    return reduce(tirx.Min, corners), reduce(tirx.Max, corners)


def _remainder(a: _Ends, b: _Ends) -> _Ends:
    by = b[0]
    unbroken = tirx.EQ(a[0] // by, a[1] // by)
    return tirx.Select(unbroken, a[0] % by, by * 0), tirx.Select(unbroken, a[1] % by, by - 1)


def _absolute(a: _Ends) -> _Ends:
    return tirx.Max(tirx.Max(a[0], -a[1]), cast(0, type_of(a[0]))), tirx.Max(-a[0], a[1])


def _choice(condition: _Ends, a: _Ends, b: _Ends) -> _Ends:
    pair = (tirx.And, tirx.Or) if type_of(a[0]) == "bool" else (tirx.Min, tirx.Max)
    low, high = (
        tirx.Select(condition[0], x, tirx.Select(condition[1], either(x, y), y))
        for either, x, y in zip(pair, a, b, strict=True)
    )
    return low, high


def _each(function: Callable[[Expr, Expr], Expr]) -> Callable[[_Ends, _Ends], _Ends]:
    """The rule of a function that grows with both operands."""
    return lambda a, b: (function(a[0], b[0]), function(a[1], b[1]))


def _across(function: Callable[[Expr, Expr], Expr]) -> Callable[[_Ends, _Ends], _Ends]:
    """The rule of one that grows with the first, and falls with the second."""
    return lambda a, b: (function(a[0], b[1]), function(a[1], b[0]))


def _not(a: _Ends) -> _Ends:
    return tirx.Not(a[1]), tirx.Not(a[0])


def _equal(a: _Ends, b: _Ends) -> _Ends:
    return _each(tirx.And)(_across(tirx.GE)(a, b), _across(tirx.GE)(b, a))


_LOGIC: dict[str, Callable[..., _Ends]] = {
    "And": _each(tirx.And),
    "Or": _each(tirx.Or),
    "Not": _not,
}
_RULES: dict[str, Callable[..., _Ends]] = _LOGIC | {
    "Add": _each(tirx.Add),
    "Sub": _across(tirx.Sub),
    "Mul": _product,
    "Min": _each(tirx.Min),
    "Max": _each(tirx.Max),
    "FloorDiv": _each(tirx.FloorDiv),
    "FloorMod": _remainder,
    "fabs": _absolute,
    "Select": _choice,
    "GT": _across(tirx.GT),
    "GE": _across(tirx.GE),
    "LT": lambda a, b: _across(tirx.GT)(b, a),
    "LE": lambda a, b: _across(tirx.GE)(b, a),
    "EQ": _equal,
    "NE": lambda a, b: _not(_equal(a, b)),
}
