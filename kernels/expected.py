"""The parts that references share: quantization, sums of products and post-ops, in float64."""

import operator
from collections.abc import Callable, Mapping, Sequence
from math import sqrt

import numpy as np

from tilewright.kernels.bounds import EPSILON, Array, Bounds
from tilewright.kernels.expected_activations import TINY, activated
from tilewright.problems.attributes import BinaryOp, EltwiseOp, PReluOp, SelectOp, SumOp
from tilewright.problems.dtypes import DType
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

# The rounding of an operand that each math mode allows.
FPMATH_ERROR = {"strict": 0.0, "tf32": 2.0**-10, "f16": 2.0**-11, "bf16": 2.0**-8, "any": 2.0**-8}
# Tensor cores cut each fp8 product to about 14 bits below the largest term of its run of 128.
# The cuts are towards zero, so they add up where the products share a sign.
_FP8_SUM_ERROR = 2.0**-8


def wide(array: Array) -> Array:
    return array.astype(np.float64)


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


def _magnitudes(inputs: Mapping[str, Array], name: str) -> Array:
    """The size of what a kernel adds up, as it may subtract zero points after summing."""
    sizes = np.abs(wide(inputs[name]))
    if (zeros := inputs.get(f"{name}_zero_points")) is not None:
        sizes += np.abs(spread(zeros, sizes.shape))
    if (scales := inputs.get(f"{name}_scales")) is not None:
        sizes *= np.abs(spread(scales, sizes.shape))
    return sizes


def contracted(
    problem: Problem,
    inputs: Mapping[str, Array],
    multiply: Callable[[Array, Array], Array],
    terms: int,
    summed_axes: tuple[Sequence[int], Sequence[int]],
) -> Bounds:
    """`multiply(src, wei)`, a sum of `terms` products along the given axes of each.

    Integers add up exactly unless a scale changes along the sum. Floats may be added in any
    order, with an error that grows as the square root of their number.
    """
    src, wei = dequantized(inputs, "src"), dequantized(inputs, "wei")
    value = multiply(src, wei)
    types = [problem.inputs[name].type for name in ("src", "wei")]
    scales = [inputs.get(f"{name}_scales") for name in ("src", "wei")]
    grouped = any(
        s is not None and any(s.shape[axis] > 1 for axis in axes)
        for s, axes in zip(scales, summed_axes, strict=True)
    )
    integers = all(type.is_integer for type in types) and not grouped
    if integers and all(s is None for s in scales):
        return Bounds.around(value)
    size = multiply(_magnitudes(inputs, "src"), _magnitudes(inputs, "wei"))
    if integers:  # the last term is this reference's own rounding
        return Bounds.around(value, 4 * EPSILON * np.abs(value) + 2.0**-48 * size)
    epsilon = 2.0**-52 if DType.F64 in types else EPSILON
    error = (4 + sqrt(terms)) * epsilon * size + terms * TINY
    if DType.F32 in types and (rounding := FPMATH_ERROR[problem.attributes.fpmath]):
        error += 2 * rounding * np.minimum(size, 4 * np.sqrt(multiply(src * src, wei * wei)))
    if problem.attributes.acc_mode in ("relaxed", "any") and all(t[:2] == "f8" for t in types):
        error += _FP8_SUM_ERROR * (np.sqrt(multiply(src * src, wei * wei)) + np.abs(value) / 2)
    return Bounds.around(value, error)


def plus(x: Bounds, term: Array | None) -> Bounds:
    """`x + term`, where both may first be rounded to float32."""
    if term is None:
        return x
    added = wide(term)
    return x.map(lambda v: v + added, floor=EPSILON * (np.abs(x.value) + 2 * np.abs(added)))


def binary(alg: str, x: Bounds, y: Array) -> Bounds:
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


def prelu(x: Bounds, slope: Array) -> Bounds:
    y = x.map(lambda v: np.where(v > 0, v, v * slope))
    across = (x.low < 0) & (x.high > 0)
    return Bounds(y.value, np.where(across, np.minimum(y.low, 0), y.low), y.high)


def finished(problem: Problem, inputs: Mapping[str, Array], x: Bounds) -> Bounds:
    """The value of dst after the post-ops, scale and zero point."""
    shape = problem.outputs["dst"].shape
    if problem.attributes.post_ops and x.low is x.high and problem.operations:
        x = x.map(lambda v: wide(v.astype(np.float32)), ulps=0)  # an exact sum, as post-ops see it
    for position, op in enumerate(problem.attributes.post_ops):
        name = f"post_op{position}"
        match op:
            case EltwiseOp():
                x = activated(x, op.alg, op.alpha, op.beta)
            case BinaryOp():
                x = binary(op.alg, x, wide(inputs[name].astype(np.float32)))
            case SelectOp():
                x = _selected(x, inputs[f"{name}_condition"], wide(inputs[name].astype(np.float32)))
            case PReluOp():
                x = prelu(x, wide(inputs[name]))
            case SumOp():
                old = inputs["dst"].view(op.type.numpy) if op.type else inputs["dst"]
                x = plus(x, float(np.float32(op.scale)) * (wide(old) - op.zero_point))
    if (scales := inputs.get("dst_scales")) is not None:
        x = binary("div", x, spread(scales, shape))
    if (zeros := inputs.get("dst_zero_points")) is not None:
        x = plus(x, spread(zeros, shape))
    return x
