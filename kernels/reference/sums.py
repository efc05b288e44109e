"""Sums, and sums of products, with the error that any order of addition may have."""

from collections.abc import Callable, Mapping, Sequence
from math import prod, sqrt

import numpy as np

from tilewright.kernels.reference.attributes import dequantized, spread
from tilewright.kernels.reference.bounds import EPSILON, TINY, Array, Bounds, sum_error, wide
from tilewright.problems.dtypes import DType
from tilewright.problems.problem import Problem

# The rounding of an operand that each math mode allows.
FPMATH_ERROR = {"strict": 0.0, "tf32": 2.0**-10, "f16": 2.0**-11, "bf16": 2.0**-8, "any": 2.0**-8}
# Tensor cores cut each fp8 product to about 14 bits below the largest term of its run of 128.
# The cuts are towards zero, so they add up where the products share a sign.
FP8_SUM_ERROR = 2.0**-8


def _magnitudes(inputs: Mapping[str, Array], name: str) -> Array:
    """The size of what a kernel adds up, as it may subtract zero points after summing."""
    sizes = wide(inputs[name])
    np.abs(sizes, out=sizes)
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

    def norm() -> Array:
        return np.sqrt(multiply(dequantized(inputs, "src") ** 2, dequantized(inputs, "wei") ** 2))

    value = multiply(dequantized(inputs, "src"), dequantized(inputs, "wei"))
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
        error += 2 * rounding * np.minimum(size, 4 * norm())
    if problem.attributes.acc_mode in ("relaxed", "any") and all(t[:2] == "f8" for t in types):
        error += FP8_SUM_ERROR * (norm() + np.abs(value) / 2)
    return Bounds.around(value, error)


def bounded_sum(
    terms: Array,
    axes: Sequence[int],
    roundings: int = 0,
    whole: Callable[[Array], Array] = np.asarray,
) -> Bounds:
    """A sum, which keeps its rank, of terms that may each be off by so many roundings.

    If these are only some of the terms, `whole` gives each total from their part of it.
    """
    count = int(whole(np.array(prod(terms.shape[axis] for axis in axes))))
    value, size = whole(np.stack([x.sum(tuple(axes), keepdims=True) for x in (terms, abs(terms))]))
    error = (sum_error(count) + roundings * EPSILON) * size + count * TINY
    return Bounds.around(value, error)


def by_channel(terms: Array, channel: int, roundings: int = 0) -> Bounds:
    """The sum over every other dimension."""
    sums = bounded_sum(terms, [d for d in range(terms.ndim) if d != channel], roundings)
    return Bounds(sums.value.ravel(), sums.low.ravel(), sums.high.ravel())


def doubt(x: Bounds) -> Array:
    """How far from its value a result may lie."""
    return np.asarray(np.maximum(x.high - x.value, x.value - x.low))
