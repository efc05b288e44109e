"""The gradients of softmax and of the normalizations."""

from collections.abc import Mapping
from functools import partial
from math import prod

import numpy as np

from tilewright.kernels.reference.attributes import parameter
from tilewright.kernels.reference.bounds import EPSILON, TINY, Array, Bounds, wide
from tilewright.kernels.reference.rows import statistics_view
from tilewright.kernels.reference.sums import bounded_sum, by_channel, doubt
from tilewright.kernels.reference.totals import over_row, row_length
from tilewright.problems.drivers.normalization import Normalization
from tilewright.problems.drivers.softmax import Softmax
from tilewright.problems.gradient import Gradient

_row_sum = partial(bounded_sum, whole=over_row)


def softmax(problem: Gradient[Softmax], inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    dy, y, axes = wide(inputs["diff_dst"]), wide(inputs["dst"]), [problem.forward.axis]
    if problem.forward.alg == "logsoftmax":
        direct, share, total = dy, np.exp(y), _row_sum(dy, axes)
    else:
        direct, share, total = dy * y, y, _row_sum(dy * y, axes, roundings=1)
    taken = share * total.value
    error = np.abs(share) * doubt(total) + TINY * (1 + np.abs(total.value))
    error += EPSILON * (3 * np.abs(direct) + 10 * np.abs(taken))
    return {"diff_src": Bounds.around(direct - taken, error)}


def normalization(
    problem: Gradient[Normalization], inputs: Mapping[str, Array]
) -> dict[str, Bounds]:
    norm, shape = problem.forward, problem.forward.src.shape
    view, axes, channel = statistics_view(norm)
    kept = [1 if d in axes else size for d, size in enumerate(view)]
    count = row_length(prod(view[d] for d in axes))

    def single(name: str) -> Array:
        return wide(inputs[name].astype(np.float32))

    dy = single("diff_dst")
    if "dst" in inputs:
        dy = np.where(single("dst") > 0, dy, 0)
    per_channel = [size if d == channel else 1 for d, size in enumerate(shape)]
    g = (dy * single("scale").reshape(per_channel) if "scale" in inputs else dy).reshape(view)
    deviation = np.sqrt(
        single("variance").reshape(kept) + np.float32(parameter(norm, inputs, "eps"))
    )
    mean = single("mean").reshape(kept) if "mean" in inputs else 0
    normal = (single("src").reshape(view) - mean) / deviation

    value, error = g, 8 * EPSILON * np.abs(g)
    directions = [] if "G" in norm.flags else [normal, *[np.ones(())] * ("mean" in inputs)]
    for direction in directions:
        along = _row_sum(g * direction, axes, roundings=20)
        value = value - direction * along.value / count
        error = error + np.abs(direction) * doubt(along) / count
    value, error = ((part / deviation).reshape(shape) for part in (value, error))
    return {
        "diff_src": Bounds.around(value, error + TINY),
        "diff_src1": Bounds.around(dy),
        "diff_scale": by_channel(dy * normal.reshape(shape), channel, roundings=8),
        "diff_shift": by_channel(dy, channel),
    }
