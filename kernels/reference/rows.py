"""Softmax, the normalizations and reductions."""

from collections.abc import Callable, Mapping
from math import prod

import numpy as np

from tilewright.kernels.reference.activations import activated
from tilewright.kernels.reference.attributes import apply_binary, finished, parameter, plus, spread
from tilewright.kernels.reference.bounds import (
    EPSILON,
    TINY,
    Array,
    Bounds,
    anything_where,
    in_single,
    sum_error,
    wide,
)
from tilewright.kernels.reference.totals import over_row, row_length
from tilewright.problems.drivers.dynamic_quantize import DynamicQuantize
from tilewright.problems.drivers.normalization import (
    GroupNormalization,
    LayerNormalization,
    Normalization,
)
from tilewright.problems.drivers.reduction import Reduction
from tilewright.problems.drivers.softmax import Softmax
from tilewright.problems.dtypes import DType
from tilewright.problems.tensor import Shape


def softmax(problem: Softmax, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    src, axis = inputs["src"], problem.axis
    src = wide(src.astype(np.float32) if problem.src.type.is_integer else src)
    row_max = over_row(src.max(axis, keepdims=True, initial=-np.inf), np.maximum)
    x = src - row_max
    total = over_row(np.exp(x).sum(axis, keepdims=True))
    # Rounding x is an error of |x| epsilons in e^x; weighted by e^x, that averages below log(n).
    terms = row_length(src.shape[axis])
    relative = sum_error(terms) + (6 + np.log(terms) + np.minimum(-x, 200)) * EPSILON
    if problem.src.type is DType.F64:
        relative *= 2.0**-27
    if problem.alg == "logsoftmax":
        y = x - np.log(total)
        result = Bounds.around(y, relative + 3 * EPSILON * np.abs(y))
    else:
        y = np.exp(x) / total
        result = Bounds.around(y, np.where(np.isneginf(x), 0, relative * y + TINY))
    if problem.alg == "softmax_inf_as_zero":
        parts = (result.value, result.low, result.high)
        result = Bounds(*(np.where(np.isneginf(row_max), 0, part) for part in parts))
    if "src_scales" in inputs:
        result = apply_binary("mul", result, spread(inputs["src_scales"], src.shape))
    return {"dst": finished(problem, inputs, result)}


def statistics_view(norm: Normalization) -> tuple[Shape, tuple[int, ...], int]:
    """A shape for src, its axes along which statistics are taken, and the channel axis of src."""
    shape = norm.src.shape
    if isinstance(norm, LayerNormalization):
        return shape, (len(shape) - 1,), len(shape) - 1
    if isinstance(norm, GroupNormalization):
        return (shape[0], norm.groups, prod(shape[1:]) // norm.groups), (2,), 1
    return shape, (0, *range(2, len(shape))), 1


def normalization(problem: Normalization, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    view, axes, channel = statistics_view(problem)
    x, flags, shape = wide(inputs["src"]).reshape(view), problem.flags, problem.src.shape
    kept = [1 if d in axes else size for d, size in enumerate(view)]
    count = row_length(prod(view[d] for d in axes))

    def average(values: Array) -> Array:
        return over_row(values.sum(axes, keepdims=True)) / count

    mean = mean_error = variance_error = np.zeros(kept)
    if "G" in flags:
        mean = wide(inputs.get("mean", mean)).reshape(kept)
        variance = wide(inputs["variance"]).reshape(kept)
    else:
        if "M" not in flags:
            mean, mean_error = average(x), sum_error(count) * average(np.abs(x))
        variance = average((x - mean) ** 2)
        variance_error = (sum_error(count) + 4 * EPSILON) * variance + mean_error**2 + TINY

    squared = variance + np.float32(parameter(problem, inputs, "eps"))
    y = (x - mean) / np.sqrt(squared)
    error = mean_error / np.sqrt(squared) + np.abs(y) * (variance_error / squared / 2 + 5 * EPSILON)
    result = Bounds.around(y.reshape(shape), error.reshape(shape) + TINY)
    per_channel = [size if d == channel else 1 for d, size in enumerate(shape)]
    if "C" in flags:
        result = apply_binary("mul", result, wide(inputs["scale"]).reshape(per_channel))
    if "H" in flags:
        result = plus(result, inputs["shift"].reshape(per_channel))
    if "src_scales" in inputs:
        result = apply_binary("mul", result, spread(inputs["src_scales"], shape))
    result = plus(result, inputs.get("src1"))
    if "A" in flags or "R" in flags:
        result = activated(result, "relu", 0, 0)

    stored = problem.statistics.shape
    return {
        "dst": finished(problem, inputs, result),
        "mean": Bounds.around(mean.reshape(stored), mean_error.reshape(stored)),
        "variance": Bounds.around(variance.reshape(stored), variance_error.reshape(stored)),
    }


def reduction(problem: Reduction, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    src, axes, alg = inputs["src"], problem.axes, problem.alg
    count = prod(src.shape[d] for d in axes)

    def over(term: Callable[[Array], Array], combine: np.ufunc = np.add, start: float = 0) -> Array:
        """Reduce a slice at a time, as a whole tensor in float64 may not fit."""
        longest, total = max(axes, key=lambda d: src.shape[d], default=0), np.array(start, float)
        for x in np.array_split(src, 1 + (src.size >> 20) * bool(axes), longest):
            part = combine.reduce(term(wide(x)), axes, keepdims=True, initial=start)
            total = combine(total, part)
        return total

    if alg in ("min", "max"):
        extreme, start = (np.minimum, np.inf) if alg == "min" else (np.maximum, -np.inf)
        y = Bounds.around(over(np.asarray, extreme, start))
    elif alg == "mul":
        # In some order, a partial product may leave even the range of float64.
        large = over(lambda x: np.log2(np.maximum(abs(x), 1)))
        small = over(lambda x: -np.log2(np.where(x == 0, 1, np.minimum(abs(x), 1))))
        y = Bounds.around(over(np.asarray, np.multiply, 1)).widened(1, TINY)
        y = anything_where(np.maximum(large, small) > 1000, in_single(y))
    elif alg in ("sum", "mean"):
        error = 0 if problem.src.type.is_integer else sum_error(count) * over(np.abs)
        y = Bounds.around(over(np.asarray), error)
        y = y.map(lambda v: v / max(1, count), ulps=2) if alg == "mean" else y
    else:

        def power(x: Array) -> Bounds:
            return activated(Bounds.around(np.abs(x)), "pow", 1, problem.p)

        y = Bounds(
            over(lambda x: power(x).value),
            over(lambda x: power(x).low),
            over(lambda x: power(x).high),
        )
        y = y.widened(sum_error(count) / EPSILON)
        eps = np.float32(problem.eps)
        y = y.map(lambda v: np.maximum(v, eps) if alg.endswith("max") else np.maximum(v + eps, 0))
        y = y if "power_p" in alg else activated(y, "pow", 1, 1 / problem.p)
    return {"dst": finished(problem, inputs, in_single(y) if problem.attributes.post_ops else y)}


def dynamic_quantize(problem: DynamicQuantize, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    """Where a zero point lies near a half, it may round either way, and dst moves with it."""
    x, is_symmetric = wide(inputs["src"]), problem.alg == "symmetric"
    high = (np.abs(x) if is_symmetric else x).max(problem.axes, keepdims=True, initial=0)
    low = 0 if is_symmetric else x.min(problem.axes, keepdims=True, initial=0)
    scales = np.maximum((high - low) / problem.dst.type.limits[1], TINY)
    steps, zeros = (Bounds.around(each / scales).widened(6) for each in (x, -low))
    ends = zip(*((b.value, b.low, b.high) for b in (steps, zeros)), strict=True)
    outputs = {
        "dst": Bounds(*(step + np.rint(zero) for step, zero in ends)).widened(1),
        "dst_scales": Bounds.around(scales).widened(3),
    }
    return outputs if is_symmetric else outputs | {"dst_zero_points": zeros}
