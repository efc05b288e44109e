"""What follows a primitive's own arithmetic: the post-op chain, then quantization."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tvm import tirx

from tilewright.dsl.expr import Expr, Tensor, broadcast, cast, compute, let, read, type_of
from tilewright.dsl.expr.activations import activation
from tilewright.dsl.expr.extremes import maximum, minimum
from tilewright.dsl.expr.quantization import quantized, real
from tilewright.problems.attributes import (
    BinaryOp,
    EltwiseOp,
    GateOp,
    PostOp,
    PReluOp,
    SelectOp,
    SumOp,
)
from tilewright.problems.dtypes import DType
from tilewright.problems.problem import Problem

_ARITHMETIC = {"add": tirx.Add, "sub": tirx.Sub, "mul": tirx.Mul, "div": tirx.Div}
_COMPARISONS = {"eq": tirx.EQ, "lt": tirx.LT, "le": tirx.LE, "gt": tirx.GT, "ge": tirx.GE}


def binary(alg: str, x: Expr, y: Expr) -> Expr:
    """One of oneDNN's binary algorithms; a comparison gives 0 or 1, and NaN wins min and max."""
    one, zero = tirx.const(1, type_of(x)), tirx.const(0, type_of(x))
    if alg in _ARITHMETIC:
        return _ARITHMETIC[alg](x, y)
    if alg == "ne":
        return tirx.Select(tirx.EQ(x, y), zero, one)
    if alg in _COMPARISONS:
        return tirx.Select(_COMPARISONS[alg](x, y), one, zero)
    return (minimum if alg == "min" else maximum)(y, x)


def _old_dst(op: SumOp, stored: Expr) -> Expr:
    """The old value of dst; the sum may give its byte the other signedness."""
    if op.type in (DType.S8, DType.U8):
        least = op.type.limits[0]
        return ((stored - least) & 255) + least
    return stored


def _post_op(op: PostOp, x: Expr, operand: Callable[[str], Expr], old: Callable[[], Expr]) -> Expr:
    def other() -> Expr:
        return cast(operand(""), type_of(x))

    match op:
        case EltwiseOp():
            return activation(op.alg, x, op.alpha, op.beta)
        case BinaryOp():
            return binary(op.alg, x, other())
        case GateOp():
            return x * (
                _post_op(op.activation, other(), operand, old) if op.activation else other()
            )
        case SelectOp():
            return tirx.Select(tirx.NE(operand("_condition"), tirx.const(0, "int32")), x, other())
        case PReluOp():
            return let(x, lambda x: tirx.Select(x > 0, x, x * other()))
        case SumOp():
            return x + (cast(_old_dst(op, old()), type_of(x)) - op.zero_point) * op.scale
    raise NotImplementedError(op)


def finished(problem: Problem, inputs: Mapping[str, Tensor], value: Callable[..., Expr]) -> Tensor:
    """`dst`: `value(*at)` after the problem's post-ops, scale and zero point, all unrounded."""
    shape = problem.outputs["dst"].shape

    def operand(position: int, at: Sequence[Expr], suffix: str) -> Expr:
        return broadcast(inputs[f"post_op{position}{suffix}"], shape, at)

    def result(*at: Expr) -> Expr:
        x = value(*at)
        for position, op in enumerate(problem.attributes.post_ops):
            x = _post_op(
                op, real(x), partial(operand, position, at), lambda: read(inputs["dst"], *at)
            )
        return quantized(inputs, "dst", x, shape, at)

    return compute(shape, result, "result")


def with_gate(
    problem: Problem, inputs: Mapping[str, Tensor], product: Callable[[Tensor], Tensor]
) -> Mapping[str, Tensor]:
    """The inputs and, as the operand of any gate post-op, the `product` with its weights."""
    gates = (i for i, op in enumerate(problem.attributes.post_ops) if isinstance(op, GateOp))
    return {**inputs, **{f"post_op{i}": product(inputs["gate"]) for i in gates}}


def biased(inputs: Mapping[str, Tensor], value: Expr, bias: Callable[[Tensor], Expr]) -> Expr:
    """The value plus the element that `bias` picks, if the problem has a bias."""
    if "bia" not in inputs:
        return value
    value = real(value)
    return value + cast(bias(inputs["bia"]), type_of(value))
