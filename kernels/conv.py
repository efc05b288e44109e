"""Convolution on one to three spatial axes, in groups, with strides, dilation and padding."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilewright.dsl.declaration import Declaration, placeholders, summed
from tilewright.dsl.expr import Expr, Tensor, all_of, compute, guarded, read, shape_of
from tilewright.dsl.post_ops import biased, finished
from tilewright.dsl.quantization import dequantized
from tilewright.kernels import expected
from tilewright.kernels.bounds import EPSILON, Array, Bounds
from tilewright.problems.drivers.conv import Convolution
from tilewright.problems.drivers.window import Padding

WINOGRAD_TILE, WINOGRAD_ULPS = 4, 64


def declare(problem: Convolution) -> Declaration:
    inputs = placeholders(problem)
    src, wei = padded(dequantized(inputs, "src"), problem.padding), filters(problem, inputs)
    groups, outputs, channels, *kernel = shape_of(wei)

    def product(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
        (n, g, o, *position), (*tap, i) = at, k
        axes = zip(position, problem.strides, tap, problem.dilations, strict=True)
        pixel = [x * stride + t * dilation for x, stride, t, dilation in axes]
        return read(src, n, g * channels + i, *pixel) * read(wei, g, o, i, *tap)

    batch, _, *size = problem.dst.shape
    total = summed([batch, groups, outputs, *size], [*kernel, channels], product)
    return layer(problem, inputs, partial(read, total))


def padded(image: Tensor, padding: Padding) -> Tensor:
    """The image between borders of zeros. A negative width crops it."""
    batch, channels, *size = shape_of(image)

    def value(n: Expr, channel: Expr, *pixel: Expr) -> Expr:
        axes = list(zip(pixel, size, padding, strict=True))
        after_start = [x >= left for x, _, (left, _) in axes if left > 0]
        before_end = [x < left + length for x, length, (left, right) in axes if right > 0]
        inner = read(image, n, channel, *(x - left for x, _, (left, _) in axes))
        return guarded(all_of([*after_start, *before_end]), inner)

    lengths = (length + sum(widths) for length, widths in zip(size, padding, strict=True))
    return compute([batch, channels, *lengths], value, "padded")


def filters(problem: Convolution, inputs: Mapping[str, Tensor]) -> Tensor:
    """The weights, as [group, output channel, input channel, taps...]."""
    wei = dequantized(inputs, "wei")
    if problem.has_group_dimension:
        return wei
    return compute([1, *problem.wei.shape], lambda _, *at: read(wei, *at), "filters")


def layer(
    problem: Convolution, inputs: Mapping[str, Tensor], total: Callable[..., Expr]
) -> Declaration:
    """`total(image, group, channel of the group, *position)`, with the bias and post-ops."""
    outputs = problem.dst.shape[1] // problem.groups

    def value(n: Expr, channel: Expr, *position: Expr) -> Expr:
        place = (channel // outputs, channel % outputs) if problem.groups > 1 else (0, channel)
        return biased(inputs, total(n, *place, *position), lambda bias: read(bias, channel))

    return Declaration(problem, {"dst": finished(problem, inputs, value)})


def reference(problem: Convolution, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    return {"dst": expected.finished(problem, inputs, expected_sum(problem, inputs))}


def expected_sum(problem: Convolution, inputs: Mapping[str, Array]) -> Bounds:
    """The sum and the bias, of a convolution or a deconvolution."""
    rank, per_output = len(problem.src.shape), len(problem.kernel) + 1
    terms = prod(problem.wei.shape[-per_output:])
    axes = range(1, rank), range(-per_output, 0)
    total = expected.contracted(problem, inputs, partial(_correlate, problem), terms, axes)
    if problem.may_use_winograd:
        total = total.widened(1, _winograd_error(problem, inputs))
    bias = inputs.get("bia")
    return expected.plus(total, None if bias is None else bias.reshape(-1, *[1] * (rank - 2)))


def _winograd_error(problem: Convolution, inputs: Mapping[str, Array]) -> Array:
    """Every pixel under a tile goes through the sums of all its outputs, before it cancels."""
    src, wei = (expected.dequantized(inputs, name) ** 2 for name in ("src", "wei"))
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
    src = src.reshape(batch, groups, wei.shape[2], *src.shape[2:])
    dst = np.zeros((batch, groups, channels // groups, *size))
    for tap in np.ndindex(*problem.kernel):
        sources, targets = zip(*(_connected(problem, *at) for at in enumerate(tap)), strict=True)
        taken, sums = src[..., *sources], dst[..., *targets]
        flat = taken.reshape(*taken.shape[:3], prod(taken.shape[3:]))
        weights = np.ascontiguousarray(wei[..., *tap])
        sums += (weights * flat if wei.shape[2] == 1 else weights @ flat).reshape(sums.shape)
    return dst.reshape(problem.dst.shape)


def _connected(problem: Convolution, axis: int, tap: int) -> tuple[slice, slice]:
    """The inputs and the outputs that a tap connects. A deconvolution swaps their parts."""
    way = -1 if problem.driver == "deconv" else 1
    fine, coarse = (problem.src.shape[2 + axis], problem.dst.shape[2 + axis])[::way]
    stride, start = problem.strides[axis], tap * problem.dilations[axis] - problem.padding[axis][0]
    steps = [step for step in range(coarse) if 0 <= start + step * stride < fine]
    if not steps:
        return slice(0), slice(0)
    spread = slice(start + steps[0] * stride, start + steps[-1] * stride + 1, stride)
    inputs, outputs = (spread, slice(steps[0], steps[-1] + 1))[::way]
    return inputs, outputs
