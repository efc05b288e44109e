"""What the references of gradients share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from tilewright.kernels import expected
from tilewright.kernels.bounds import EPSILON, Array, Bounds
from tilewright.kernels.expected_activations import TINY
from tilewright.kernels.expected_sums import sum_error
from tilewright.problems.drivers.layer import Layer
from tilewright.problems.gradient import Gradient


def contracted(
    problem: Gradient[Layer],
    inputs: Mapping[str, Array],
    multiply: Callable[[Array, Array], Array],
    terms: int,
) -> Bounds:
    """`multiply(diff_dst, the other input)`, with the error that a forward product may have."""
    first, second = problem.inputs
    typed = replace(problem.forward, src=problem.inputs[first], wei=problem.inputs[second])
    operands = {"src": inputs[first], "wei": inputs[second]}
    return expected.contracted(typed, operands, multiply, terms, ((), ()))


def total(terms: Array, axes: Sequence[int], roundings: int = 0) -> Bounds:
    """A sum, which keeps its rank, of terms that may each be off by so many roundings."""
    count, along = prod(terms.shape[axis] for axis in axes), tuple(axes)
    size = np.abs(terms).sum(along, keepdims=True)
    error = (sum_error(count) + roundings * EPSILON) * size + count * TINY
    return Bounds.around(terms.sum(along, keepdims=True), error)


def by_channel(terms: Array, channel: int, roundings: int = 0) -> Bounds:
    """The sum over every other dimension."""
    sums = total(terms, [d for d in range(terms.ndim) if d != channel], roundings)
    return Bounds(sums.value.ravel(), sums.low.ravel(), sums.high.ravel())


def doubt(x: Bounds) -> Array:
    """How far from its value a result may lie."""
    return np.asarray(np.maximum(x.high - x.value, x.value - x.low))
