"""A pointwise expression in interval arithmetic. Integers are exact."""

import math
from collections.abc import Mapping
from functools import cache, reduce

import numpy as np

from tilewright.kernels.reference.activations import activated
from tilewright.kernels.reference.attributes import BINARY
from tilewright.kernels.reference.bounds import EPSILON, TINY, Array, Bounds, anything_where, wide
from tilewright.problems import post_ops
from tilewright.problems.drivers.pointwise import Pointwise
from tilewright.problems.dtypes import DType
from tilewright.problems.terms import COMPARISONS, WRAPS, Term

_LOGIC = {"and": np.logical_and, "or": np.logical_or, "not": np.logical_not}
_Value = tuple[Bounds, Array]
"""With where it hangs on a test, or an integer, that rounding may decide either way."""


def pointwise(problem: Pointwise, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    shape, real = problem.dst.shape, np.float64 if problem.needs_doubles else np.float32

    @cache
    def value(term: Term) -> _Value:
        operands = [value(each)[0] for each in term.operands]
        doubts = [value(each)[1] for each in term.operands]
        exact = [each.value for each in operands]
        if term.op == "where":
            x, y = ((b.value, b.low, b.high) for b in operands[1:])
            chosen = Bounds(*(np.where(exact[0], a, b) for a, b in zip(x, y, strict=True)))
            return chosen, doubts[0] | np.where(exact[0], doubts[1], doubts[2])
        doubts += [np.isneginf(each.low) & np.isposinf(each.high) for each in operands]
        if term.op == "number":
            result = _exact(wide(np.array(term.value, real)) if term.is_real else term.value)
        elif term.op == "index":
            result = _exact(np.indices(shape, np.int64, sparse=True)[term.whole])
        elif term.op == "load":
            result = _exact(_taken(inputs[f"src{term.value}"], exact))
        elif term.op == "real":
            result = _exact(wide(exact[0].astype(real)))
        elif not term.operands[0].is_real:
            result = _exact(_on_integers(term.op, *exact))
        elif term.is_real:
            result = _rounded(_on_reals(term, operands), real)
        else:
            first, *others = _corners(term.op, operands)
            doubts += [each != first for each in others]
            if term.op in ("eq", "ne"):
                x_, y_ = operands
                overlap = (x_.low <= y_.high) & (y_.low <= x_.high)
                doubts.append(overlap & ((x_.low < x_.high) | (y_.low < y_.high)))
            result = _exact(first.astype(np.int64))
        return result, reduce(np.logical_or, doubts, np.array(False))

    result, doubt = value(problem.expression)
    if not problem.expression.is_real:
        whole = result.value.astype(problem.dst.dtype if problem.dst.type.is_integer else real)
        result = Bounds.around(wide(whole))
    return {"dst": anything_where(doubt, result)}


def examples(problem: Pointwise, rng: np.random.Generator) -> dict[str, Array]:
    """Integers near zero, or that range over the table which they index and a little past it."""
    ends = {name: 3 for name, spec in problem.inputs.items() if spec.type.is_integer}
    for load in (term for term in problem.expression.walk() if term.op == "load"):
        for at, size in zip(load.operands, problem.sources[load.whole].shape, strict=True):
            for name in {f"src{term.value}" for term in at.walk() if term.op == "load"} & {*ends}:
                ends[name] = max(ends[name], size + 1)
    specs = problem.inputs
    return {
        name: rng.integers(-2, end, specs[name].shape, endpoint=True).clip(*specs[name].type.limits)
        for name, end in ends.items()
    }


def _exact(value: Array | float) -> Bounds:
    return Bounds.around(np.asarray(value))


def _taken(source: Array, at: list[Array]) -> Array:
    type = np.int64 if source.dtype.kind in "iu" else np.float64
    if not source.size:
        return np.zeros((), type)
    inside = (np.clip(i, 0, size - 1) for i, size in zip(at, source.shape, strict=True))
    return np.asarray(source[tuple(inside)], type)


def _on_integers(op: str, *operands: Array) -> Array:
    if op in WRAPS:
        result = operands[0].astype(DType(op).numpy)
    elif op in ("floordiv", "mod"):
        result = np.divmod(operands[0], np.where(operands[1], operands[1], 1))[op == "mod"]
    else:
        result = (_LOGIC.get(op) or BINARY[op])(*operands)
    return np.asarray(result, np.int64)


def _corners(op: str, operands: list[Bounds]) -> list[Array]:
    """A function at the values themselves, and then at each corner of their bounds."""
    x, y = operands[0], operands[-1]
    points = [(x.value, y.value), *((a, b) for a in (x.low, x.high) for b in (y.low, y.high))]
    if op in (*COMPARISONS, *BINARY, "power"):
        return [np.asarray(BINARY.get(op, np.power)(a, b)) for a, b in points]
    if op == "isnan":
        return [np.isnan(a) for a, _ in points]
    return [np.trunc(np.nan_to_num(a).clip(-(2.0**62), 2.0**62)) for a, _ in points]


def _on_reals(term: Term, operands: list[Bounds]) -> Bounds:
    op, x = term.op, operands[0]
    if op in post_ops.ELTWISE:
        return activated(x, op, *(*(each.value for each in term.operands[1:]), 0, 0)[:2])
    if op in ("sin", "cos"):  # Neither is steeper than 1.
        return Bounds.around(getattr(np, op)(x.value), x.high - x.low + 4 * EPSILON)
    if op == "erf":
        return x.map(lambda v: np.asarray(np.frompyfunc(math.erf, 1, 1)(v), np.float64), 8, TINY)
    if op in ("floor", "ceil"):
        return x.map(getattr(np, op), ulps=0)
    value, *ends = _corners(op, operands)
    result = Bounds(value, reduce(np.minimum, ends, value), reduce(np.maximum, ends, value))
    doubt = reduce(np.logical_or, (np.isnan(end) != np.isnan(value) for end in ends))
    if op in ("div", "power"):
        pole = operands[op == "div"]
        doubt |= (pole.low < pole.high) & (pole.low <= 0) & (pole.high >= 0)
        result = result.widened(3 if op == "div" else 8, TINY)
    return anything_where(doubt, result)


def _rounded(x: Bounds, real: type) -> Bounds:
    """A kernel may round each result, or keep a product whole within a multiply-add."""
    value, low, high = (wide(np.asarray(each).astype(real)) for each in (x.value, x.low, x.high))
    return Bounds(value, np.minimum(low, x.low), np.maximum(high, x.high))
