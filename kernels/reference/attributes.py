"""Quantization, post-ops and run-time parameters, in float64."""

import operator
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tilewright.kernels.reference.activations import activated
from tilewright.kernels.reference.bounds import EPSILON, TINY, Array, Bounds, wide
from tilewright.problems.attributes import BinaryOp, EltwiseOp, GateOp, PReluOp, SelectOp, SumOp
from tilewright.problems.primitive import Primitive
from tilewright.problems.problem import Problem

BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}


def parameter(problem: Primitive, inputs: Mapping[str, Array], name: str) -> float:
    """A number such as eps, which a problem either fixes or takes as an input."""
    return float(inputs[name].item() if name in inputs else getattr(problem, name))


def spread(array: Array, shape: Sequence[int]) -> Array:
    """Repeat grouped values so that they broadcast against `shape`."""
    for axis, size in enumerate(shape):
        if array.shape[axis] not in (1, size):
            array = np.repeat(array, size // array.shape[axis], axis)
    return wide(array)


def dequantized(inputs: Mapping[str, Array], name: str) -> Array:
    values = wide(inputs[name])
    if (zeros := inputs.get(f"{name}_zero_points")) is not None:
        values -= spread(zeros, values.shape)
    if (scales := inputs.get(f"{name}_scales")) is not None:
        values *= spread(scales, values.shape)
    return values


def plus(x: Bounds, term: Array | None) -> Bounds:
    """`x + term`, where both may first be rounded to float32."""
    if term is None:
        return x
    added = wide(term)
    return x.map(lambda v: v + added, floor=EPSILON * (np.abs(x.value) + 2 * np.abs(added)))


def apply_binary(alg: str, x: Bounds, y: Array) -> Bounds:
    if alg in ("add", "sub"):
        return plus(x, y if alg == "add" else -y)
    result = x.map(lambda v: wide(BINARY[alg](v, y)), ulps=3 if alg in ("mul", "div") else 0)
    if alg in ("eq", "ne"):
        either = (x.low < x.high) & (x.low <= y) & (y <= x.high)
        low, high = np.where(either, 0, result.low), np.where(either, 1, result.high)
        return Bounds(result.value, low, high)
    return result


def _selected(x: Bounds, condition: Array, other: Array) -> Bounds:
    return Bounds(*(np.where(condition != 0, v, other) for v in (x.value, x.low, x.high)))


def apply_prelu(x: Bounds, slope: Array) -> Bounds:
    y = x.map(lambda v: np.where(v > 0, v, v * slope))
    across = (x.low < 0) & (x.high > 0)
    return Bounds(y.value, np.where(across, np.minimum(y.low, 0), y.low), y.high)


def _times(x: Bounds, y: Bounds) -> Bounds:
    corners = [a * b for a in (x.low, x.high) for b in (y.low, y.high)]
    product = Bounds(x.value * y.value, np.fmin.reduce(corners), np.fmax.reduce(corners))
    return product.widened(3, TINY)


def finished(
    problem: Problem, inputs: Mapping[str, Array], x: Bounds, gate: Bounds | None = None
) -> Bounds:
    """The value of dst after the post-ops, scale and zero point. A `gate` is a second product."""
    shape = problem.outputs["dst"].shape
    if problem.attributes.post_ops and x.low is x.high and problem.operations:
        x = x.map(lambda v: wide(v.astype(np.float32)), ulps=0)  # an exact sum, as post-ops see it
    for position, op in enumerate(problem.attributes.post_ops):
        name = f"post_op{position}"
        match op:
            case EltwiseOp():
                x = activated(x, op.alg, op.alpha, op.beta)
            case BinaryOp():
                x = apply_binary(op.alg, x, wide(inputs[name].astype(np.float32)))
            case GateOp(activation=f) if gate:
                x = _times(x, activated(gate, f.alg, f.alpha, f.beta) if f else gate)
            case SelectOp():
                x = _selected(x, inputs[f"{name}_condition"], wide(inputs[name].astype(np.float32)))
            case PReluOp():
                x = apply_prelu(x, wide(inputs[name]))
            case SumOp():
                old = inputs["dst"].view(op.type.numpy) if op.type else inputs["dst"]
                x = plus(x, float(np.float32(op.scale)) * (wide(old) - op.zero_point))
    if (scales := inputs.get("dst_scales")) is not None:
        x = apply_binary("div", x, spread(scales, shape))
    if (zeros := inputs.get("dst_zero_points")) is not None:
        x = plus(x, spread(zeros, shape))
    return x
