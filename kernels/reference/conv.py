"""Convolution and deconvolution."""

from collections.abc import Mapping
from functools import partial
from math import prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilewright.kernels.reference.attributes import dequantized, finished, plus
from tilewright.kernels.reference.bounds import EPSILON, Array, Bounds, wide
from tilewright.kernels.reference.sums import contracted
from tilewright.problems.drivers.conv import BETWEEN, Convolution
from tilewright.problems.dtypes import DType

WINOGRAD_TILE, WINOGRAD_ULPS = 4, 64


def reference(problem: Convolution, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    if problem.depthwise:
        return {"dst": _pair(problem, inputs)}
    return {"dst": finished(problem, inputs, _sum(problem, inputs))}


def _sum(problem: Convolution, inputs: Mapping[str, Array]) -> Bounds:
    """The sum and the bias, of a convolution or a deconvolution."""
    rank, per_output = len(problem.src.shape), len(problem.kernel) + 1
    terms = prod(problem.wei.shape[-per_output:])
    axes = range(1, rank), range(-per_output, 0)
    total = contracted(problem, inputs, partial(_correlate, problem), terms, axes)
    if problem.may_use_winograd:
        total = total.widened(1, _winograd_error(problem, inputs))
    bias = inputs.get("bia")
    return plus(total, None if bias is None else bias.reshape(-1, *[1] * (rank - 2)))


def _winograd_error(problem: Convolution, inputs: Mapping[str, Array]) -> Array:
    """Every pixel under a tile goes through the sums of all its outputs, before it cancels."""
    src, wei = (dequantized(inputs, name) ** 2 for name in ("src", "wei"))
    for axis, stride in enumerate(problem.strides, 2):
        reach = (WINOGRAD_TILE - 1) * stride + 2
        widths = [(reach, reach) if d == axis else (0, 0) for d in range(src.ndim)]
        src = sliding_window_view(np.pad(src, widths), 2 * reach + 1, axis).max(-1)
    size = np.sqrt(_correlate(problem, src, wei))
    return WINOGRAD_ULPS * EPSILON * size


def _correlate(problem: Convolution, src: Array, wei: Array) -> Array:
    """Add up, tap by tap, the products for the pixels that the tap connects."""
    groups, (batch, channels, *size) = problem.groups, problem.dst.shape
    wei = wei.reshape(groups, channels // groups, -1, *problem.kernel)
    src = np.ascontiguousarray(src).reshape(batch, groups, wei.shape[2], *src.shape[2:])
    dst = np.zeros((batch, groups, channels // groups, *size))
    for tap in np.ndindex(*problem.kernel):
        sources, targets = zip(*(_connected(problem, *at) for at in enumerate(tap)), strict=True)
        taken, sums = src[..., *sources], dst[..., *targets]
        weights = np.ascontiguousarray(wei[..., *tap])
        if wei.shape[2] == 1:
            sums += weights.reshape(*weights.shape[:2], *[1] * len(size)) * taken
        else:
            flat = taken.reshape(*taken.shape[:3], prod(taken.shape[3:]))
            sums += (weights @ flat).reshape(sums.shape)
    return dst.reshape(problem.dst.shape)


def _connected(problem: Convolution, axis: int, tap: int) -> tuple[slice, slice]:
    """The inputs and the outputs that a tap connects. A deconvolution swaps their parts."""
    way = -1 if problem.driver == "deconv" else 1
    fine, coarse = (problem.src.shape[2 + axis], problem.dst.shape[2 + axis])[::way]
    stride, start = problem.strides[axis], tap * problem.dilations[axis] - problem.padding[axis][0]
    steps = [step for step in range(coarse) if 0 <= start + step * stride < fine]
    if not steps:
        return slice(0), slice(0)
    strided = slice(start + steps[0] * stride, start + steps[-1] * stride + 1, stride)
    inputs, outputs = (strided, slice(steps[0], steps[-1] + 1))[::way]
    return inputs, outputs


def _pair(problem: Convolution, inputs: Mapping[str, Array]) -> Bounds:
    """Where the tensor between may round either way, the second sum may too."""
    (first, names), (second, later) = problem.parts()
    own = {name: inputs[names[name]] for name in first.inputs}
    between = finished(first, own, _sum(first, own))
    value, low, high = (
        _stored(x, first.dst.type) for x in (between.value, between.low, between.high)
    )
    own = {name: {**inputs, BETWEEN: value}[later[name]] for name in second.inputs}
    gap = dequantized(own | {"src": np.maximum(high - value, value - low)}, "src")
    error = _correlate(second, np.abs(gap), np.abs(dequantized(own, "wei")))
    total = _sum(second, own)
    total = Bounds(total.value, total.low - error, total.high + error) if error.any() else total
    return finished(second, own, total)


def _stored(values: Array, type: DType) -> Array:
    if type.is_integer:
        return wide(np.clip(np.rint(values), *type.limits))
    return wide(values.astype(np.float32).astype(type.numpy))
