"""Folding a term's constants, and the tests that the spans of its integers settle."""

import operator
from dataclasses import replace

import numpy as np
from ml_dtypes import bfloat16

from tilewright.problems import sizes
from tilewright.problems.dtypes import DType
from tilewright.problems.tensor import Shape
from tilewright.problems.terms import COMPARISONS, WRAPS, Spans, Term, apply, number

_ON_REALS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", *COMPARISONS)},
    "real": lambda x: x,
    "linear": lambda x, alpha, beta: alpha * x + beta,
    "to_bf16": bfloat16,
    "to_f16": np.float16,
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1}


def simplified(term: Term, shape: Shape) -> Term:
    return _simplest(term, Spans(shape, {}))


def _simplest(term: Term, spans: Spans) -> Term:
    if term.op == "where":
        test = _simplest(term.operands[0], spans)
        x, y = map(_simplest, term.operands[1:], spans.sides(test))
        if _is_fixed(test) or repr(x) == repr(y):
            return y if test == number(0) else x
        return apply("where", test, x, y)
    term = replace(term, operands=tuple(_simplest(each, spans) for each in term.operands))
    if term.op in ("load", "number"):
        return term
    if term.operands and (term.is_real or term.operands[0].is_real):
        return _of_reals(term)
    term = _of_integers(term, spans)
    low, high = spans(term)
    return number(low) if low == high else term


def _is_fixed(term: Term) -> bool:
    return term.op == "number" and not isinstance(term.value, sizes.Size)


def _of_reals(term: Term) -> Term:
    """Only what f32 and f64 would compute alike is folded."""
    if term.op not in _ON_REALS or not all(map(_is_fixed, term.operands)):
        return term
    with np.errstate(all="ignore"):
        single, double = (
            float(_ON_REALS[term.op](*(type(each.value) for each in term.operands)))
            for type in (np.float32, np.float64)
        )
    if single != double:
        return term
    return number(single if term.is_real else int(single))


def _of_integers(term: Term, spans: Spans) -> Term:
    if not term.operands:
        return term
    op, x, y = term.op, term.operands[0], term.operands[-1]
    if op in WRAPS:
        return x if spans.within(x, *DType(op).limits) else term
    (a, b), (c, d) = spans(x), spans(y)
    below, above = sizes.least(c - b), sizes.least(a - d)  # y - x and x - y, at least
    if op in _NEUTRAL and y == number(_NEUTRAL[op]):
        return x
    if op in ("add", "mul") and x == number(_NEUTRAL[op]):
        return y
    if op in ("min", "max") and max(below, above) >= 0:
        return x if (below >= 0) == (op == "min") else y
    if op == "mod" and sizes.least(a) >= 0 and below > 0:
        return x
    if op in ("floordiv", "mod") and x.op == "add":  # (high * y + low) in its parts
        for high, low in (x.operands, x.operands[::-1]):
            if high.op == "mul" and high.operands[1] == y and spans.within(low, 0, c - 1):
                return low if op == "mod" else high.operands[0]
    if op == "ne" and y == number(0) and spans.within(x, 0, 1):
        return x
    if op in COMPARISONS:
        orders = [
            o for o, can in ((-1, above < 0), (0, max(above, below) <= 0), (1, below < 0)) if can
        ]
        outcomes = {getattr(operator, op)(order, 0) for order in orders}
        return number(int(outcomes.pop())) if len(outcomes) == 1 else term
    if op == "not" and _is_fixed(x):
        return number(int(not x.value))
    for fixed, other in ((x, y), (y, x)) if op in ("and", "or") else ():
        if _is_fixed(fixed):
            settles = bool(fixed.value) == (op == "or")
            return number(int(op == "or")) if settles else _simplest(apply("ne", other, 0), spans)
    return term
