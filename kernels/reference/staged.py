"""Dropout, post-ops, computed scales and stochastic rounding, after an f32 result."""

from collections.abc import Mapping
from math import floor, log2, prod

import ml_dtypes
import numpy as np

from tilewright.kernels.reference.attributes import finished, spread
from tilewright.kernels.reference.bounds import Array, Bounds, wide
from tilewright.problems.staged import ROUNDING_STREAM, SCALE_LIMITS, Staged, computed_scales


def reference(problem: Staged, inputs: Mapping[str, Array], first: Bounds) -> dict[str, Bounds]:
    x, dst, outputs = first.map(lambda v: v), problem.whole.dst, {}
    positions = inputs.get("positions")  # in the whole, if this is a piece of a larger problem
    if positions is None:
        positions = np.arange(prod(dst.shape)).reshape(dst.shape)
    if problem.attributes.dropout:
        share = float(inputs["dropout_probability"].item())
        chance = _uniform(inputs["dropout_seed"].item(), inputs["dropout_offset"].item(), positions)
        x = x.map(lambda v: np.where(chance >= share, v / (1 - np.float64(share)), 0), ulps=4)
        outputs["dropout_mask"] = Bounds.around(wide(chance >= share))
    x = finished(problem, inputs, x)
    if computed_scales(problem.attributes):
        outputs["dst_scales"], x = _scaled(problem, x)
    if "rounding_seed" in inputs:
        chance = _uniform(inputs["rounding_seed"].item(), ROUNDING_STREAM, positions)
        info = ml_dtypes.finfo(dst.dtype)

        def rounded(v: Array) -> Array:
            step = 2.0 ** (np.maximum(np.frexp(v)[1] - 1, info.minexp) - info.nmant)
            return np.asarray(np.ceil(v / step - chance) * step)

        x = x.widened(2).map(rounded, ulps=0)
    return {name: {"dst": x, **outputs}[name] for name in problem.outputs}


def _scaled(problem: Staged, x: Bounds) -> tuple[Bounds, Bounds]:
    """The scales, and dst. Where a group's scale could round either way, dst may follow either."""
    rule, dst, spec = (
        computed_scales(problem.attributes),
        problem.whole.dst,
        problem.outputs["dst_scales"],
    )
    assert rule is not None
    top = float(ml_dtypes.finfo(dst.dtype).max)
    grouped = (*dst.shape[:-2], spec.shape[-2], rule.groups[0], spec.shape[-1], rule.groups[1])

    def scale(sizes: Array, slack: float) -> Array:
        peak = np.broadcast_to(sizes, dst.shape).reshape(grouped).max((-3, -1)) * slack
        if rule.rule == "mx":
            return np.asarray(2.0 ** np.maximum(np.floor(np.log2(peak)) - floor(log2(top)), -127))
        return wide(np.clip(peak / top, *SCALE_LIMITS).astype(spec.dtype))

    least, greatest = np.maximum(np.maximum(x.low, -x.high), 0), np.maximum(-x.low, x.high)
    found = scale(np.abs(x.value), 1), scale(least, 1 - 2.0**-22), scale(greatest, 1 + 2.0**-22)
    usual, *ends = (spread(each, dst.shape) for each in found)
    low, high = (
        f(v / ends[0], v / ends[1]) for f, v in ((np.minimum, x.low), (np.maximum, x.high))
    )
    return Bounds(*found), Bounds(x.value / usual, low, high).map(
        lambda v: np.clip(v, -top, top), 3
    )


def _uniform(seed: int, offset: int, positions: Array) -> Array:
    position, low = positions.astype(np.uint64), np.uint64(2**32 - 1)
    block, offset = position - position % 4, offset % 2**64
    a, b = (np.full_like(position, half) for half in (offset % 2**32, offset >> 32))
    c: Array = block & low
    d: Array = block >> 32
    for done in range(10):
        key = (seed + 0x9E3779B9 * done) % 2**32, ((seed >> 32) + 0xBB67AE85 * done) % 2**32
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = q >> 32 ^ b ^ key[0], q & low, p >> 32 ^ d ^ key[1], p & low
    words = np.choose((position % 4).astype(np.intp), [a, b, c, d])
    return np.asarray((words >> 8) * 2.0**-24)
