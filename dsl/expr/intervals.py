"""Interval arithmetic on the whole numbers of an expression, for many boxes of values at once."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import isfinite, nan, prod
from typing import Any, TypeAlias

import numpy as np
from tvm import ir, tirx

from tilewright.dsl.expr import Expr, Tensor, Var, as_read, called, is_argument, size_in, type_of
from tilewright.dsl.expr.extremes import extreme_of
from tilewright.dsl.expr.reductions import is_carried
from tilewright.problems.sizes import greatest, least

Bound: TypeAlias = Any
"""A number, or an array of them."""
Interval: TypeAlias = tuple[Bound, Bound]
"""The least and greatest value: 0 or 1 for a condition, and NaN for what may not be whole."""

UNKNOWN = nan, nan
_ALIASES = {"Select": "if_then_else", "BitwiseAnd": "And", "BitwiseOr": "Or", "BitwiseNot": "Not"}


@dataclass(frozen=True)
class Term:
    """An expression as plain data. One with a `span` is a leaf, which takes any value in it."""

    kind: str
    operands: tuple["Term", ...] = ()
    span: Interval | None = None

    def leaves(self, whole: "Term | None" = None) -> list["Term"]:
        """Those that vary. `whole` counts as one."""
        if self.span is not None or self == whole:
            return [self] if self == whole or (self.span and self.span[0] < self.span[1]) else []
        return [leaf for operand in self.operands for leaf in operand.leaves(whole)]

    def interval(self, box: Mapping["Term", Interval] | None = None) -> Interval:
        if box and self in box:
            return box[self]
        if self.span is not None:
            return np.float64(self.span[0]), np.float64(self.span[1])
        with np.errstate(all="ignore"):
            return _RULES[self.kind](*(operand.interval(box) for operand in self.operands))


def spans_of(extents: Mapping[Var, int]) -> dict[Var, Interval]:
    """The values that each index may take, at any call."""
    return {var: (0, greatest(extent) - 1) for var, extent in extents.items()}


class Terms:
    """Makes terms, given what each integer argument can hold. `infinity` stands in for one."""

    def __init__(self, limits: Mapping[str, Interval], infinity: float = nan) -> None:
        self._limits, self._infinity = limits, infinity
        self._spans: dict[Tensor, Interval] = {}

    def of(self, value: Expr, ranges: Mapping[Var, Interval]) -> Term:
        if isinstance(value, tirx.IntImm | tirx.FloatImm):
            number = value.value if isfinite(value.value) else self._infinity
            return Term(str(value.value), span=(number, number) if number % 1 == 0 else UNKNOWN)
        if isinstance(value, tirx.Var):
            size = size_in(value)
            span = UNKNOWN if size is None else (least(size), greatest(size))
            return Term(value.name, span=ranges.get(value, span))
        operands = tuple(self.of(operand, ranges) for operand in operands_of(value))
        if found := as_read(value):
            return Term(f"{found[0].name}[...]", operands, self.span_of(found[0]))
        kind, type = called(value) or value.__class__.__name__, type_of(value)
        kind = extreme.plain.__name__ if (extreme := extreme_of(value)) else kind
        kind = _ALIASES.get(kind, kind) if type == "bool" or kind == "Select" else kind
        limits = _limits(type)
        if kind in _RULES:
            term = Term(kind, operands)
            low, high = term.interval()
            fits = limits is UNKNOWN or limits[0] <= low <= high <= limits[1]
            if fits or (kind != "Cast" and isfinite(low)):
                return term
        return Term(f"{kind.lower()}(...)", operands, (0, 1) if type == "bool" else limits)

    def span_of(self, tensor: Tensor) -> Interval:
        """What any element may be."""
        if tensor not in self._spans:
            self._spans[tensor] = self._span(tensor)
        return self._spans[tensor]

    def _span(self, tensor: Tensor) -> Interval:
        whole = _limits(str(tensor.dtype))
        if is_argument(tensor) or not hasattr(tensor.op, "body"):
            return self._limits.get(tensor.name, whole)
        if is_carried(tensor):
            return whole
        body, axes = tensor.op.body[tensor.value_index], [*tensor.op.axis, *tensor.op.reduce_axis]
        ranges = {axis.var: _range_of(axis) for axis in axes}
        if not isinstance(body, tirx.Reduce):
            low, high = self.of(body, ranges).interval()
        else:
            low, high = self.of(body.source[0], ranges).interval()
            step, spans = body.combiner.result[0], [ranges[axis.var] for axis in body.axis]
            if isinstance(step, tirx.Add):
                count = prod(last - first + 1 for first, last in spans)
                low, high = low * count, high * count
            elif isinstance(step, tirx.Mul) and not 0 <= low <= high <= 1:
                return whole
        return (float(low), float(high)) if isfinite(low + high) else whole


def operands_of(value: Expr) -> Sequence[Expr]:
    if isinstance(value, ir.Call):
        return [a for a in value.args if hasattr(a.ty, "dtype")]
    names = "condition", "true_value", "false_value", "a", "b", "value", "body"
    return [getattr(value, name) for name in names if hasattr(value, name)]


def _limits(type: str) -> Interval:
    return UNKNOWN if "int" not in type else (np.iinfo(type).min, np.iinfo(type).max)


def _range_of(axis: tirx.IterVar) -> Interval:
    first, count = size_in(axis.dom.min), size_in(axis.dom.extent)
    return (
        UNKNOWN if first is None or count is None else (least(first), greatest(first + count) - 1)
    )


def _corners(function: Callable[[Bound, Bound], Bound]) -> Callable[[Interval, Interval], Interval]:
    """The rule of a function that is monotonic in each operand."""

    def rule(a: Interval, b: Interval) -> Interval:
        values = [function(x, y) for x in a for y in b]
        return reduce(np.minimum, values), reduce(np.maximum, values)

    return rule


def _quotient(a: Interval, b: Interval) -> Interval:
    most, nonzero = np.maximum(-a[0], a[1]), (b[0] > 0) | (b[1] < 0)
    return _choice((nonzero, nonzero), _corners(np.floor_divide)(a, b), (-most, most))


def _remainder(a: Interval, b: Interval) -> Interval:
    unbroken = (b[0] == b[1]) & (a[0] // b[0] == a[1] // b[0]) & (b[0] != 0)
    anywhere = np.minimum(b[0] + 1, 0), np.maximum(b[1] - 1, 0)
    return _choice((unbroken, unbroken), (a[0] % b[0], a[1] % b[0]), anywhere)


def _bitwise(function: np.ufunc) -> Callable[[Interval, Interval], Interval]:
    def rule(a: Interval, b: Interval) -> Interval:
        top = 2 ** np.ceil(
            np.log2(np.maximum(np.maximum(-a[0], a[1]), np.maximum(-b[0], b[1])) + 1)
        )
        low, high = np.where((a[0] >= 0) & (b[0] >= 0), 0, -top), top - 1
        for mask in (a, b) if function is np.bitwise_and else ():
            low, high = np.where(mask[0] >= 0, [0 * low, np.minimum(high, mask[1])], [low, high])
        known = (a[0] == a[1]) & (b[0] == b[1])
        exact = function(np.int64(a[0]), np.int64(b[0]))
        return _choice((known, known), (exact, exact), (low, high))

    return rule


def _less(a: Interval, b: Interval) -> Interval:
    return 1.0 * (a[1] < b[0]), 1.0 - (a[0] >= b[1])


def _not(a: Interval) -> Interval:
    return 1 - a[1], 1 - a[0]


def _differ(a: Interval, b: Interval) -> Interval:
    return _corners(np.maximum)(_less(a, b), _less(b, a))


def _choice(condition: Interval, a: Interval, b: Interval) -> Interval:
    def end(side: int, either: np.ufunc) -> Bound:
        chosen = np.where(condition[1], either(a[side], b[side]), b[side])
        return np.where(condition[0], a[side], chosen)[()]

    return end(0, np.minimum), end(1, np.maximum)


_RULES: dict[str, Callable[..., Interval]] = {
    "Add": _corners(operator.add),
    "Sub": _corners(operator.sub),
    "Mul": _corners(operator.mul),
    "Min": _corners(np.minimum),
    "Max": _corners(np.maximum),
    "And": _corners(np.minimum),
    "Or": _corners(np.maximum),
    "LShift": _corners(lambda x, bits: x * 2.0**bits),
    "RShift": _corners(lambda x, bits: x // 2.0**bits),
    "BitwiseAnd": _bitwise(np.bitwise_and),
    "BitwiseOr": _bitwise(np.bitwise_or),
    "BitwiseXor": _bitwise(np.bitwise_xor),
    "FloorDiv": _quotient,
    "FloorMod": _remainder,
    "Cast": lambda a: a,
    "fabs": lambda a: (np.maximum(np.maximum(a[0], -a[1]), 0), np.maximum(-a[0], a[1])),
    "if_then_else": _choice,
    "Not": _not,
    "LT": _less,
    "GT": lambda a, b: _less(b, a),
    "GE": lambda a, b: _not(_less(a, b)),
    "LE": lambda a, b: _not(_less(b, a)),
    "NE": _differ,
    "EQ": lambda a, b: _not(_differ(a, b)),
}
