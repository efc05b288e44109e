"""What layer, group and batch normalization share. They differ in where statistics are taken.

The variance is the mean square about the mean, which takes a second pass but cannot cancel.
As in oneDNN, the scale of src multiplies the normalized value.
"""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np
from tvm import tirx

from tilewright.dsl.expr import Expr, Tensor, broadcast, cast, compute, let, read
from tilewright.dsl.expr.activations import activation
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.post_ops import finished
from tilewright.dsl.expr.reductions import reduced
from tilewright.kernels import expected
from tilewright.kernels.bounds import EPSILON, Array, Bounds
from tilewright.kernels.expected_activations import TINY, activated
from tilewright.kernels.expected_sums import sum_error
from tilewright.kernels.parameters import given, number
from tilewright.problems.drivers.normalization import Normalization
from tilewright.problems.tensor import Shape


def declare(
    problem: Normalization, groups: Shape, dims: Sequence[int], channel: int
) -> Declaration:
    """src is cut into `groups` along each dimension, and each group has its own statistics.

    The statistics that are arguments have only the dimensions `dims`.
    """
    inputs, shape, flags = placeholders(problem), problem.src.shape, problem.flags
    members = [size // count if count else 1 for size, count in zip(shape, groups, strict=True)]
    pooled = [d for d, size in enumerate(members) if size != 1]

    def src(*at: Expr) -> Expr:
        return cast(read(inputs["src"], *at), "float32")

    def statistic(name: str, value: Tensor) -> Tensor:
        """The argument of that name if it is given, and otherwise each group's mean value."""
        if "G" in flags:
            return compute(groups, lambda *at: inputs[name](*(at[d] for d in dims)), f"the_{name}")

        def member(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
            place = [i * members[d] if groups[d] > 1 else 0 for d, i in enumerate(at)]
            for d, step in zip(pooled, k, strict=True):
                place[d] += step
            return read(value, *place)

        total = reduced(groups, [members[d] for d in pooled], member, f"{name}_total")
        return compute(groups, lambda *at: total(*at) / max(1, prod(members)), f"the_{name}")

    # Where channels share statistics, each gets a copy, so that they can lie side by side.
    each = [shape[d] if count > 1 else count for d, count in enumerate(groups)]
    statistics, centred = {}, compute(shape, src, "values")
    if "M" not in flags:
        mean = statistics["mean"] = statistic("mean", centred)
        centre = compute(each, lambda *at: broadcast(mean, each, at), "centre")
        centred = compute(shape, lambda *at: src(*at) - broadcast(centre, shape, at), "centred")
    squares = compute(shape, lambda *at: let(centred(*at), lambda x: x * x), "squares")
    variance = statistics["variance"] = statistic("variance", squares)
    eps = number(problem, inputs, "eps")
    inverse = compute(groups, lambda *at: 1.0 / tirx.sqrt(variance(*at) + eps), "inverse")
    folds_scale = "C" in flags and groups[channel] > 1

    def gain(*at: Expr) -> Expr:
        y = broadcast(inverse, each, at)
        return y * read(inputs["scale"], at[channel]) if folds_scale else y

    gains = compute(each, gain, "gains")

    def value(*at: Expr) -> Expr:
        y = centred(*at) * broadcast(gains, shape, at)
        if "C" in flags and not folds_scale:
            y *= read(inputs["scale"], at[channel])
        if "H" in flags:
            y += read(inputs["shift"], at[channel])
        if "src_scales" in inputs:
            y *= broadcast(inputs["src_scales"], shape, at)
        if "A" in flags:
            y += cast(read(inputs["src1"], *at), "float32")
        return activation("relu", y) if {"A", "R"} & set(flags) else y

    def saved(name: str) -> Tensor:
        def element(*at: Expr) -> Expr:
            where = dict(zip(dims, at, strict=True))
            return read(statistics[name], *(where.get(d, 0) for d in range(len(shape))))

        return compute(problem.outputs[name].shape, element, f"saved_{name}")

    others = {name: saved(name) for name in problem.outputs if name != "dst"}
    return Declaration(problem, {"dst": finished(problem, inputs, value), **others})


def reference(
    problem: Normalization,
    inputs: Mapping[str, Array],
    view: Shape,
    axes: tuple[int, ...],
    channel: int,
) -> dict[str, Bounds]:
    """Statistics are taken along `axes`, with src reshaped to `view`."""
    x, flags, shape = expected.wide(inputs["src"]).reshape(view), problem.flags, problem.src.shape
    kept = [1 if d in axes else size for d, size in enumerate(view)]
    count = max(1, prod(view[d] for d in axes))

    def average(values: Array) -> Array:
        return np.asarray(values.sum(axes, keepdims=True) / count)

    mean = mean_error = variance_error = np.zeros(kept)
    if "G" in flags:
        mean = expected.wide(inputs.get("mean", mean)).reshape(kept)
        variance = expected.wide(inputs["variance"]).reshape(kept)
    else:
        if "M" not in flags:
            mean, mean_error = average(x), sum_error(count) * average(np.abs(x))
        variance = average((x - mean) ** 2)
        variance_error = (sum_error(count) + 4 * EPSILON) * variance + mean_error**2 + TINY

    spread = variance + np.float32(given(problem, inputs, "eps"))
    y = (x - mean) / np.sqrt(spread)
    error = mean_error / np.sqrt(spread) + np.abs(y) * (variance_error / spread / 2 + 5 * EPSILON)
    result = Bounds.around(y.reshape(shape), error.reshape(shape) + TINY)
    per_channel = [size if d == channel else 1 for d, size in enumerate(shape)]
    if "C" in flags:
        result = expected.binary("mul", result, expected.wide(inputs["scale"]).reshape(per_channel))
    if "H" in flags:
        result = expected.plus(result, inputs["shift"].reshape(per_channel))
    if "src_scales" in inputs:
        result = expected.binary("mul", result, expected.spread(inputs["src_scales"], shape))
    result = expected.plus(result, inputs.get("src1"))
    if "A" in flags or "R" in flags:
        result = activated(result, "relu", 0, 0)

    stored = problem.statistics.shape
    return {
        "dst": expected.finished(problem, inputs, result),
        "mean": Bounds.around(mean.reshape(stored), mean_error.reshape(stored)),
        "variance": Bounds.around(variance.reshape(stored), variance_error.reshape(stored)),
    }
