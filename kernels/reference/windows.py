"""Pooling, local response normalization and resampling."""

from collections.abc import Mapping
from math import prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilewright.kernels.reference.activations import activated
from tilewright.kernels.reference.attributes import apply_binary, finished, parameter, plus
from tilewright.kernels.reference.bounds import EPSILON, Array, Bounds, in_single, sum_error, wide
from tilewright.problems.drivers.lrn import LocalResponseNormalization
from tilewright.problems.drivers.pool import Pooling
from tilewright.problems.drivers.resampling import Resampling
from tilewright.problems.drivers.window import extent


def _windows(problem: Pooling, image: Array, fill: float) -> Array:
    """A view with the shape of dst, followed by that of the kernel."""
    margins = [(left, max(right, 0)) for left, right in problem.padding]
    padded = np.pad(image, [(0, 0), (0, 0), *margins], constant_values=fill)
    covered = list(map(extent, problem.kernel, problem.dilations))
    view = sliding_window_view(padded, covered, tuple(range(2, image.ndim)))
    outputs = (
        slice(0, n * s, s) for n, s in zip(problem.dst.shape[2:], problem.strides, strict=True)
    )
    return np.asarray(view[:, :, *outputs, *(slice(None, None, d) for d in problem.dilations)])


def pool(problem: Pooling, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    x, taps = wide(inputs["src"]), tuple(range(-len(problem.kernel), 0))
    inside = _windows(problem, np.ones((1, 1, *x.shape[2:])), 0).sum(taps)
    if problem.alg == "max":
        value = _windows(problem, x, -np.inf).max(taps)
        clamped = np.maximum(value, problem.lowest)
        value = np.where(inside == 0, clamped, value)
        y = Bounds(value, value, clamped)
    else:
        count = inside if problem.alg == "avg_np" else prod(problem.kernel)
        error = sum_error(prod(problem.kernel)) * _windows(problem, np.abs(x), 0).sum(taps)
        y = Bounds.around(_windows(problem, x, 0).sum(taps) / count, error / count)
    return {"dst": finished(problem, inputs, in_single(y) if problem.attributes.post_ops else y)}


def lrn(problem: LocalResponseNormalization, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    x, reach = wide(inputs["src"]), (problem.size - 1) // 2
    total, count = x * x, problem.size ** len(problem.window_dims)
    for dim in problem.window_dims:
        padded = np.pad(total, [(reach, reach) if d == dim else (0, 0) for d in range(x.ndim)])
        total = sliding_window_view(padded, 2 * reach + 1, dim).sum(-1)
    alpha, k = (parameter(problem, inputs, name) for name in ("alpha", "k"))
    base = Bounds.around(total * alpha / count).widened(sum_error(count) / EPSILON + 2)
    factor = activated(plus(base, np.array([k], np.float32)), "pow", 1, -problem.beta)
    return {"dst": apply_binary("mul", factor, x)}


def resampling(problem: Resampling, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    x = wide(inputs["src"])
    both = np.stack([x, np.abs(x)], axis=-1)
    for axis, (before, after) in enumerate(zip(x.shape, problem.dst.shape, strict=True)):
        if before == after:
            continue
        centres = (np.arange(after) + 0.5) * before / after
        if problem.alg == "nearest":
            both = both.take(centres.astype(int), axis)
            continue
        below, share = np.divmod(centres - 0.5, 1)
        left, right = (both.take(below.astype(int) + s, axis, mode="clip") for s in (0, 1))
        share = share.reshape(after, *[1] * (x.ndim - axis))
        both = left * (1 - share) + right * share
    y = Bounds.around(both[..., 0], 0 if problem.alg == "nearest" else 12 * EPSILON * both[..., 1])
    return {"dst": finished(problem, inputs, in_single(y) if problem.attributes.post_ops else y)}
