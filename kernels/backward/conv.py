"""The gradients of convolution and deconvolution.

A tap joins a pixel of the `coarse` image, the result of a convolution, to one of the `fine` image,
its source. In a deconvolution they change places. The tap's gradient is the sum of their products.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from tilewright.dsl.expr import Expr, compute, read, shape_of
from tilewright.dsl.expr.declaration import Declaration, placeholders, summed
from tilewright.kernels.backward import expected
from tilewright.kernels.backward.layer import mirrored, with_bias
from tilewright.kernels.bounds import Array, Bounds
from tilewright.kernels.conv import padded
from tilewright.kernels.expected import wide
from tilewright.problems.drivers.conv import Convolution
from tilewright.problems.gradient import DATA, Gradient


def declare(problem: Gradient[Convolution]) -> Declaration:
    if problem.direction == DATA:
        return mirrored(problem)
    conv, inputs = problem.forward, placeholders(problem)
    way = 1 if conv.driver == "conv" else -1
    coarse, fine = (inputs["diff_dst"], inputs["src"])[::way]
    fine = padded(fine, conv.padding)
    batch, _, *size = shape_of(coarse)
    rows, columns = (shape_of(image)[1] // conv.groups for image in (coarse, fine))

    def product(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
        (g, row, column, *tap), (n, *position) = at, k
        axes = zip(position, conv.strides, tap, conv.dilations, strict=True)
        pixel = [x * stride + t * dilation for x, stride, t, dilation in axes]
        factor = read(coarse, n, g * rows + row, *position)
        return factor * read(fine, n, g * columns + column, *pixel)

    total = summed([conv.groups, rows, columns, *conv.kernel], [batch, *size], product)

    def value(*at: Expr) -> Expr:
        g, o, i, *tap = at if conv.has_group_dimension else (0, *at)
        return read(total, g, *(o, i)[::way], *tap)

    return with_bias(problem, inputs, compute(conv.wei.shape, value, "result"))


def reference(problem: Gradient[Convolution], inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    conv = problem.forward
    groups, (batch, channels, *size), outputs = conv.groups, conv.src.shape, conv.dst.shape[1]
    filters = groups, outputs // groups, channels // groups, *conv.kernel

    def grouped(image: Array) -> Array:
        """[group, channel, sample, pixels...]"""
        shape = batch, groups, image.shape[1] // groups, *image.shape[2:]
        return np.moveaxis(image.reshape(shape), 0, 2)

    def flat(image: Array) -> Array:
        return image.reshape(*image.shape[:2], prod(image.shape[2:]))

    def to_src(diff_dst: Array, wei: Array) -> Array:
        result, weights = np.zeros((batch, channels, *size)), wei.reshape(filters)
        for tap, sources, targets in _taps(conv):
            sums, taken = grouped(result)[sources], grouped(diff_dst)[targets]
            turned = np.ascontiguousarray(weights[tap].swapaxes(1, 2))
            sums += (turned @ flat(taken)).reshape(sums.shape)
        return result

    def to_wei(diff_dst: Array, src: Array) -> Array:
        result = np.zeros(filters)
        for tap, sources, targets in _taps(conv):
            left, right = grouped(diff_dst)[targets], grouped(src)[sources]
            result[tap] = flat(left) @ flat(right).swapaxes(1, 2)
        return result.reshape(conv.wei.shape)

    if problem.direction == DATA:
        terms = filters[1] * prod(conv.kernel)
        return {"diff_src": expected.contracted(problem, inputs, to_src, terms)}
    pixels = size if conv.driver == "deconv" else conv.dst.shape[2:]
    return {
        "diff_wei": expected.contracted(problem, inputs, to_wei, batch * prod(pixels)),
        "diff_bia": expected.by_channel(wide(inputs["diff_dst"]), 1),
    }


def _taps(conv: Convolution) -> Iterator[tuple[Any, Any, Any]]:
    """Each tap that joins any pixels, with those of src and of dst, as indices of the last axes."""
    way = -1 if conv.driver == "deconv" else 1
    fine, coarse = (conv.src.shape[2:], conv.dst.shape[2:])[::way]
    for tap in np.ndindex(*conv.kernel):
        spread, close = [], []
        for axis, (stride, (left, _)) in enumerate(zip(conv.strides, conv.padding, strict=True)):
            reached = np.arange(coarse[axis]) * stride + tap[axis] * conv.dilations[axis] - left
            (steps,) = np.nonzero((reached >= 0) & (reached < fine[axis]))
            if steps.size:
                spread.append(slice(reached[steps[0]], reached[steps[-1]] + 1, stride))
                close.append(slice(steps[0], steps[-1] + 1))
        if len(close) == len(tap):
            sources, targets = (spread, close)[::way]
            yield (..., *tap), (..., *sources), (..., *targets)
