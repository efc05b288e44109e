"""The gradients of pooling, local response normalization and resampling."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilewright.kernels.reference.attributes import parameter
from tilewright.kernels.reference.bounds import EPSILON, TINY, Array, Bounds, sum_error, wide
from tilewright.problems.drivers.lrn import LocalResponseNormalization
from tilewright.problems.drivers.pool import Pooling
from tilewright.problems.drivers.resampling import Resampling
from tilewright.problems.gradient import Gradient


def pool(problem: Gradient[Pooling], inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    pool, dy = problem.forward, wide(inputs["diff_dst"])
    margins = [(0, 0), (0, 0), *((left, max(right, 0)) for left, right in pool.padding)]
    inside = np.pad(np.ones((1, 1, *pool.src.shape[2:]), bool), margins)

    def under(image: Array, tap: Sequence[int]) -> Array:
        """The elements of a padded image that a tap meets, in the shape of dst."""
        axes = zip(tap, pool.dilations, pool.strides, dy.shape[2:], strict=True)
        return image[:, :, *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes)]

    taps = list(np.ndindex(*pool.kernel))
    if pool.alg == "max":
        x, winner = np.pad(wide(inputs["src"]), margins), np.full(dy.shape, -1)
        peak = np.full(dy.shape, -np.inf)
        for number, tap in enumerate(taps):
            found = under(x, tap)
            wins = under(inside, tap) & ((found > peak) | np.isnan(found) | (winner < 0))
            peak, winner = np.where(wins, found, peak), np.where(wins, number, winner)
    else:
        dy = dy / (len(taps) if pool.alg == "avg_p" else sum(under(inside, tap) for tap in taps))
    value, size = np.zeros((2, *dy.shape[:2], *inside.shape[2:]))
    for number, tap in enumerate(taps):
        share = np.where(winner == number, dy, 0) if pool.alg == "max" else dy
        under(value, tap)[...] += share
        under(size, tap)[...] += np.abs(share)
    image = [slice(left, left + n) for (left, _), n in zip(margins, pool.src.shape, strict=True)]
    error = (sum_error(len(taps)) + 2 * EPSILON) * size[*image] + TINY * (size[*image] > 0)
    return {"diff_src": Bounds.around(value[*image], error)}


def lrn(
    problem: Gradient[LocalResponseNormalization], inputs: Mapping[str, Array]
) -> dict[str, Bounds]:
    lrn, dy, x = problem.forward, wide(inputs["diff_dst"]), wide(inputs["src"])
    reach, count = (lrn.size - 1) // 2, lrn.size ** len(lrn.window_dims)

    def window(values: Array) -> Array:
        for dim in lrn.window_dims if values.size else ():
            widths = [(reach, reach) if d == dim else (0, 0) for d in range(x.ndim)]
            values = sliding_window_view(np.pad(values, widths), 2 * reach + 1, dim).sum(-1)
        return values

    alpha, k = (parameter(lrn, inputs, name) for name in ("alpha", "k"))
    base = k + alpha / count * window(x * x)
    direct, factor = dy * base**-lrn.beta, 2 * alpha * lrn.beta / count * x
    pull = direct * x / base
    relative = (2 + abs(lrn.beta)) * (sum_error(count) + (8 + 3 * np.abs(np.log(base))) * EPSILON)
    error = np.abs(direct) * relative + np.abs(factor) * window(np.abs(pull) * relative) + TINY
    return {"diff_src": Bounds.around(direct - factor * window(pull), error)}


def resampling(problem: Gradient[Resampling], inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    dy, relative = wide(inputs["diff_dst"]), EPSILON
    both = np.stack([dy, np.abs(dy)], axis=-1)
    for axis, (before, after) in enumerate(zip(problem.forward.src.shape, dy.shape, strict=True)):
        if before == after:
            continue
        centres = (np.arange(after) + 0.5) * before / after
        sources = [(centres, np.ones(after))]
        if problem.forward.alg == "linear":
            below, share = np.divmod(centres - 0.5, 1)
            sources = [(below, 1 - share), (below + 1, share)]
        outputs = np.moveaxis(both, axis, -1)
        sums = np.zeros((*outputs.shape[:-1], before))
        for place, weights in sources:
            np.add.at(sums.T, np.clip(place.astype(int), 0, before - 1), (outputs * weights).T)
        both = np.moveaxis(sums, -1, axis)
        relative += sum_error(2 * after // before + 1) + 2 * EPSILON
    return {"diff_src": Bounds.around(both[..., 0], relative * both[..., 1] + TINY)}
