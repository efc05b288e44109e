"""An author's function of attention's scores, in the forms that schedules are quick with."""

from collections.abc import Mapping
from math import inf

import tvm_ffi
from tvm import ir, te, tirx

from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Mutator,
    Var,
    as_read,
    cast,
    find,
    index,
    is_binary,
    is_call,
    reads_in,
    simplify,
    size_in,
    stride_of,
    substitute,
    type_of,
    variables,
)
from tilewright.dsl.expr.intervals import Terms, spans_of
from tilewright.problems.sizes import greatest, least

COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)
_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max)
_LEAST_FACTOR, _GREATEST_FACTOR = 2.0**-32, 2.0**32


def without_masks(logit: Expr, score: Var) -> tuple[Expr, list[Expr]]:
    """The logit where some conditions hold, which ignore the score. Elsewhere it is -inf."""
    if isinstance(logit, tirx.Select):
        condition, kept, hidden = logit.condition, logit.true_value, logit.false_value
    elif is_call(logit, "if_then_else"):
        condition, kept, hidden = logit.args
    else:
        return logit, []
    if _is_hidden(kept):
        condition, kept, hidden = tirx.Not(condition), hidden, kept
    if not _is_hidden(hidden) or score in variables(condition):
        return logit, []
    if reads_in(kept) and not isinstance(logit, tirx.Select):  # They may need the condition.
        return logit, [condition]
    rest, conditions = without_masks(kept, score)
    return rest, [condition, *conditions]


def causal_offset(condition: Expr, query: Var, key: Var) -> Expr | None:
    """The number or size by which a condition is `key <= query + offset`."""
    if not isinstance(condition, tirx.LT | tirx.LE | tirx.GT | tirx.GE):
        return None
    if type_of(condition.a) != INDEX or reads_in(condition):
        return None
    a, b = condition.a, condition.b
    margin = b - a if isinstance(condition, tirx.LT | tirx.LE) else a - b
    offset = size_in(simplify(margin + key - query - int(isinstance(condition, tirx.LT | tirx.GT))))
    is_small = offset is not None and max(-least(offset), greatest(offset)) < 2**30
    return index(offset) if offset is not None and is_small else None


def bound_on(condition: Expr, key: Var) -> tuple[Expr, Expr, int, bool] | None:
    """A `narrowed` comparison as `b - a >= least`, if that difference moves by one with the key and
    reads nothing by it: a, b, least, and whether it grows, which makes it a lower bound."""
    if not isinstance(condition, tirx.LT | tirx.LE | tirx.GT | tirx.GE):
        return None
    a, b = (condition.a, condition.b)[:: 1 if isinstance(condition, tirx.LT | tirx.LE) else -1]
    if type_of(a) != "int32" or (stride := _stride(tirx.Sub(b, a), key)) not in (1, -1):
        return None
    return a, b, int(isinstance(condition, tirx.LT | tirx.GT)), stride == 1


def folded(logit: Expr, score: Var) -> Expr:
    """With one multiplier for each run of constants that multiply or divide the score.

    50 * tanh(score * 0.125 / 50)    ->    tanh(score * 0.0025) * 50
    """

    def fold(node: tirx.Mul | tirx.Div, mutator: Mutator) -> Expr:
        node = mutator.default_mutate(node)
        x, by = node.a, node.b
        if isinstance(node, tirx.Mul) and isinstance(x, tirx.FloatImm):
            x, by = by, x
        if (factor := _moderate(by)) is None or score not in variables(x):
            return node
        factor = factor if isinstance(node, tirx.Mul) else 1 / factor
        if isinstance(x, tirx.Mul) and (inner := _moderate(x.b)) is not None:
            x, factor = x.a, factor * inner
        return tirx.Mul(x, tirx.const(factor, type_of(x)))

    rules = [(te.Tensor, lambda tensor, _: tensor), ((tirx.Mul, tirx.Div), fold)]
    return tvm_ffi.structural_mutate(logit, rules)


def around_tanh(logit: Expr, score: Var) -> tuple[Expr, Expr] | None:
    """f and g, each in terms of the score, if the logit is g(tanh(f(score)))."""
    calls = [c for c in find(logit, ir.Call) if is_call(c, "tanh") and score in variables(c)]
    if len(calls) != 1 or find(logit, tirx.Let) or any(map(_guards_reads, find(logit, ir.Call))):
        return None
    own = tirx.Var("tanh", "float32")

    def named(call: ir.Call, mutator: Mutator) -> Expr:
        return own if call.same_as(calls[0]) else mutator.default_mutate(call)

    outer = tvm_ffi.structural_mutate(logit, [(te.Tensor, lambda t, _: t), (ir.Call, named)])
    return (
        None if score in variables(outer) else (calls[0].args[0], substitute(outer, {own: score}))
    )


def linear_bias(logit: Expr, score: Var, key: Var) -> tuple[Expr, Expr, Expr] | None:
    """The rest, a bias and its slope, if the logit adds a multiple of the key's distance from some
    position, as ALiBi does."""
    if isinstance(logit, tirx.Add | tirx.Sub) and score in variables(logit.a):
        rest, bias = logit.a, logit.b if isinstance(logit, tirx.Add) else -logit.b
    elif isinstance(logit, tirx.Add):
        rest, bias = logit.b, logit.a
    else:
        return None
    slope = None if score in variables(bias) else _slope(bias, key)
    return None if slope is None else (rest, bias, slope)


def _slope(value: Expr, key: Var) -> Expr | None:
    if isinstance(value, tirx.Mul | tirx.Div) and key not in variables(value.b):
        slope = _slope(value.a, key)
        return None if slope is None else type(value)(slope, value.b)
    if isinstance(value, tirx.Mul) and key not in variables(value.a):
        return _slope(tirx.Mul(value.b, value.a), key)
    if not isinstance(value, tirx.Cast) or "int" not in type_of(value.value):
        return None
    stride = _stride(value.value, key)
    return tirx.const(stride, "float32") if stride else None


def _stride(position: Expr, key: Var) -> int | None:
    """Through sums, whose terms may have been `narrowed`."""
    if key not in variables(position):
        return 0
    if isinstance(position, tirx.Cast) and position.value.same_as(key):
        return 1
    if not isinstance(position, tirx.Add | tirx.Sub):
        return (
            stride_of(position, key)
            if type_of(position) == INDEX and not reads_in(position)
            else None
        )
    a, b = _stride(position.a, key), _stride(position.b, key)
    return None if a is None or b is None else a + b if isinstance(position, tirx.Add) else a - b


def reads_by(value: Expr, var: Var) -> bool:
    """Whether a variable has a say in which elements a value reads."""
    calls = (call for call in find(value, ir.Call) if as_read(call) or _guards_reads(call))
    return any(var in variables(call) for call in calls)


def narrowed(value: Expr, extents: Mapping[Var, int]) -> Expr:
    """Positions that are compared, or made floats, are computed in 32 bits where those hold them.
    A vector of 64-bit integers takes twice the registers, and AVX2 converts it a lane at a time."""
    terms, spans = Terms({}), spans_of(extents)

    def narrow(node: Expr) -> Expr | None:
        if type_of(node) != INDEX:
            return None
        if isinstance(node, tirx.Cast) and type_of(node.value) == "int32":
            return node.value
        low, high = terms.of(node, spans).interval()
        if not -(2**31) <= low <= high < 2**31:
            return None
        if not (is_binary(node) and isinstance(node, _ARITHMETIC)):
            return cast(node, "int32")
        a, b = narrow(node.a), narrow(node.b)
        return None if a is None or b is None else type(node)(a, b)

    def converted(node: tirx.Cast, mutator: Mutator) -> Expr:
        small = narrow(node.value) if type_of(node) == "float32" else None
        return mutator.default_mutate(node) if small is None else tirx.Cast("float32", small)

    def compared(node: tirx.LT, mutator: Mutator) -> Expr:
        a, b = narrow(node.a), narrow(node.b)
        return mutator.default_mutate(node) if a is None or b is None else type(node)(a, b)

    rules = [(te.Tensor, lambda tensor, _: tensor), (tirx.Cast, converted), (COMPARISONS, compared)]
    return tvm_ffi.structural_mutate(value, rules)


def _guards_reads(call: Expr) -> bool:
    return is_call(call, "if_then_else") and any(map(reads_in, call.args[1:]))


def _is_hidden(value: Expr) -> bool:
    return isinstance(value, tirx.FloatImm) and value.value == -inf


def _moderate(value: Expr) -> float | None:
    """The constant that it is, if a product of two such stays well within f32."""
    number = float(value.value) if isinstance(value, tirx.FloatImm) else 0.0
    return number if _LEAST_FACTOR < abs(number) < _GREATEST_FACTOR else None
