"""The gradients of inner product, convolution and deconvolution."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from types import EllipsisType

import numpy as np

from tilewright.kernels.reference.bounds import Array, Bounds, wide
from tilewright.kernels.reference.sums import by_channel, contracted
from tilewright.problems.drivers.conv import Convolution
from tilewright.problems.drivers.ip import InnerProduct
from tilewright.problems.drivers.layer import Layer
from tilewright.problems.gradient import Gradient
from tilewright.problems.primitive import DATA

_Index = tuple[EllipsisType | slice | int, ...]


def _contracted(
    problem: Gradient[Layer],
    inputs: Mapping[str, Array],
    multiply: Callable[[Array, Array], Array],
    terms: int,
) -> Bounds:
    """`multiply(diff_dst, the other input)`, with the error that a forward product may have."""
    first, second = problem.inputs
    typed = replace(problem.forward, src=problem.inputs[first], wei=problem.inputs[second])
    operands = {"src": inputs[first], "wei": inputs[second]}
    return contracted(typed, operands, multiply, terms, ((), ()))


def ip(problem: Gradient[InnerProduct], inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    batch, channels = problem.forward.dst.shape
    if problem.direction == DATA:
        over_channels = partial(np.tensordot, axes=(1, 0))
        return {"diff_src": _contracted(problem, inputs, over_channels, channels)}
    return {
        "diff_wei": _contracted(problem, inputs, partial(np.tensordot, axes=(0, 0)), batch),
        "diff_bia": by_channel(wide(inputs["diff_dst"]), 1),
    }


def conv(problem: Gradient[Convolution], inputs: Mapping[str, Array]) -> dict[str, Bounds]:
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
            transposed = np.ascontiguousarray(weights[tap].swapaxes(1, 2))
            sums += (transposed @ flat(taken)).reshape(sums.shape)
        return result

    def to_wei(diff_dst: Array, src: Array) -> Array:
        result = np.zeros(filters)
        for tap, sources, targets in _taps(conv):
            a, b = grouped(diff_dst)[targets], grouped(src)[sources]
            result[tap] = flat(a) @ flat(b).swapaxes(1, 2)
        return result.reshape(conv.wei.shape)

    if problem.direction == DATA:
        terms = filters[1] * prod(conv.kernel)
        return {"diff_src": _contracted(problem, inputs, to_src, terms)}
    pixels = size if conv.driver == "deconv" else conv.dst.shape[2:]
    return {
        "diff_wei": _contracted(problem, inputs, to_wei, batch * prod(pixels)),
        "diff_bia": by_channel(wide(inputs["diff_dst"]), 1),
    }


def _taps(conv: Convolution) -> Iterator[tuple[_Index, _Index, _Index]]:
    """Each tap that joins any pixels, with those of src and of dst, as indices of the last axes."""
    way = -1 if conv.driver == "deconv" else 1
    fine, coarse = (conv.src.shape[2:], conv.dst.shape[2:])[::way]
    for tap in np.ndindex(*conv.kernel):
        strided, close = [], []
        for axis, (stride, (left, _)) in enumerate(zip(conv.strides, conv.padding, strict=True)):
            reached = np.arange(coarse[axis]) * stride + tap[axis] * conv.dilations[axis] - left
            (steps,) = np.nonzero((reached >= 0) & (reached < fine[axis]))
            if steps.size:
                strided.append(slice(reached[steps[0]], reached[steps[-1]] + 1, stride))
                close.append(slice(steps[0], steps[-1] + 1))
        if len(close) == len(tap):
            sources, targets = (strided, close)[::way]
            yield (..., *tap), (..., *sources), (..., *targets)
