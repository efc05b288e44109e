"""A pointwise expression. Only an index that may leave its source is clamped."""

from collections.abc import Callable, Sequence

from tvm import tirx

from tilewright.dsl.expr import (
    INDEX,
    Expr,
    all_of,
    cast,
    clamp,
    compute,
    guarded,
    index,
    let,
    read,
    type_of,
)
from tilewright.dsl.expr.activations import activation
from tilewright.dsl.expr.declaration import Declaration, placeholders, value_type
from tilewright.dsl.expr.integers import wrapped
from tilewright.dsl.expr.post_ops import binary
from tilewright.problems import post_ops, sizes
from tilewright.problems.drivers.pointwise import Pointwise
from tilewright.problems.dtypes import DType
from tilewright.problems.terms import TRUTHS, WRAPS, Spans, Term

_TESTS = {"eq": tirx.EQ, "lt": tirx.LT, "le": tirx.LE, "gt": tirx.GT, "ge": tirx.GE}
_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    name: getattr(tirx, name) for name in ("sin", "cos", "erf", "floor", "ceil", "power")
}
_LARGEST_WHOLE = 2.0**62


def declare(problem: Pointwise) -> Declaration:
    inputs, dst = placeholders(problem), problem.dst
    real = "float64" if problem.needs_doubles else "float32"

    def truth(term: Term, at: Sequence[Expr], spans: Spans) -> Expr:
        if term.op in ("and", "or"):
            both = (truth(each, at, spans) for each in term.operands)
            return (tirx.And if term.op == "and" else tirx.Or)(*both)
        if term.op == "not":
            return tirx.Not(truth(term.operands[0], at, spans))
        if term.op not in (*_TESTS, "ne", "isnan"):
            return tirx.NE(value(term, at, spans), index(0))
        operands = [value(each, at, spans) for each in term.operands]
        if term.op == "isnan":
            return tirx.isnan(*operands)
        return _TESTS[term.op](*operands) if term.op != "ne" else tirx.Not(tirx.EQ(*operands))

    def loaded(term: Term, at: Sequence[Expr], spans: Spans) -> Expr:
        type, places, tests = real if term.is_real else INDEX, [], []
        for each, size in zip(term.operands, problem.sources[term.whole].shape, strict=True):
            places.append(value(each, at, spans))
            if not spans.within(each, 0, size - 1):
                places[-1] = clamp(places[-1], index(0), index(size - 1))
                tests += [tirx.GT(index(size), index(0))] if sizes.least(size) < 1 else []
        x = read(inputs[f"src{term.value}"], *places)
        # After a cast from the unsigned type that holds s64, TVM would rule out negative values.
        return guarded(
            all_of(tests), tirx.reinterpret(INDEX, x) if term.type is DType.S64 else cast(x, type)
        )

    def value(term: Term, at: Sequence[Expr], spans: Spans) -> Expr:
        match term.op:
            case "number":
                return tirx.const(term.value, real) if term.is_real else index(term.whole)
            case "index":
                return at[term.whole]
            case "load":
                return loaded(term, at, spans)
            case "where":
                test, *choices = term.operands
                a, b = (value(c, at, s) for c, s in zip(choices, spans.sides(test), strict=True))
                by_position = all(each.op != "load" for each in test.walk())
                refined = spans.sides(test)[0] is not spans
                choose = guarded if by_position or refined else tirx.Select
                return choose(truth(test, at, spans), a, b)
            case op if op in TRUTHS:
                return tirx.Select(truth(term, at, spans), index(1), index(0))
        x, *others = (value(each, at, spans) for each in term.operands)
        if term.op in ("int", *post_ops.ELTWISE) and term.operands[0].op != "load":
            x = _opaque(x)
        match term.op:
            case "real":
                return cast(x, real)
            case "int":
                return let(x, _truncated)
            case "floordiv" | "mod":
                return _divided(term.op, x, others[0], sizes.least(spans(term.operands[1])[0]))
            case op if op in WRAPS:
                return wrapped(DType(op), x)
            case op if op in post_ops.ELTWISE:
                return activation(op, x, *(each.value for each in term.operands[1:]))
            case op if op in _FUNCTIONS:
                return _FUNCTIONS[op](x, *others)
        return binary(term.op, x, *others)

    def result(*at: Expr) -> Expr:
        x = value(problem.expression, at, spans := Spans(dst.shape, {}))
        if not dst.type.is_integer:
            return cast(x, real)
        fits = spans.within(problem.expression, *dst.type.limits)
        return cast(x if fits else wrapped(dst.type, x), value_type(dst.type))

    return Declaration(problem, {"dst": compute(dst.shape, result, "result")})


def _opaque(x: Expr) -> Expr:
    """TVM fails on a named float that it finds to be constant, if it has copied the name."""
    return tirx.reinterpret(type_of(x), tirx.reinterpret(type_of(x).replace("float", "int"), x))


def _truncated(x: Expr) -> Expr:
    """Towards zero. NaN gives 0, and what no integer holds gives a very large one."""
    within = activation("clip", x, -_LARGEST_WHOLE, _LARGEST_WHOLE)
    return cast(tirx.Select(tirx.isnan(x), tirx.const(0, type_of(x)), within), INDEX)


def _divided(op: str, x: Expr, by: Expr, least: int) -> Expr:
    """A divisor of 0 counts as 1. Neither it nor -1 reaches the instruction, which could trap."""
    divide = tirx.FloorDiv if op == "floordiv" else tirx.FloorMod
    if least >= 0:
        return divide(x, by if least else tirx.Max(by, index(1)))
    magnitude = tirx.Max(tirx.Max(by, -by), index(1))
    sign = tirx.Select(tirx.LT(by, index(0)), index(-1), index(1))
    return divide(x * sign, magnitude) * (index(1) if op == "floordiv" else sign)
