"""Layer, group and batch normalization. They differ in where statistics are taken.

The variance is the mean square about the mean, which takes a second pass but cannot cancel.
As in oneDNN, the scale of src multiplies the normalized value.
"""

from collections.abc import Sequence
from math import prod

from tvm import tirx

from tilewright.dsl.expr import Expr, Tensor, broadcast, cast, compute, let, read
from tilewright.dsl.expr.activations import activation
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.post_ops import finished
from tilewright.dsl.expr.reductions import reduced
from tilewright.kernels.parameters import number
from tilewright.problems.drivers.normalization import (
    GroupNormalization,
    LayerNormalization,
    Normalization,
)
from tilewright.problems.sizes import larger
from tilewright.problems.tensor import Shape


def grouping(norm: Normalization) -> tuple[Shape, Sequence[int], int]:
    """The statistics' shape at the rank of src, the dimensions that they keep, and the channel."""
    shape = norm.src.shape
    if isinstance(norm, LayerNormalization):
        return (*shape[:-1], 1), range(len(shape) - 1), len(shape) - 1
    spatial = (1,) * (len(shape) - 2)
    if isinstance(norm, GroupNormalization):
        return (shape[0], norm.groups, *spatial), (0, 1), 1
    return (1, shape[1], *spatial), (1,), 1


def declare(problem: Normalization) -> Declaration:
    groups, dims, channel = grouping(problem)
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
            place = [i * members[d] if groups[d] != 1 else 0 for d, i in enumerate(at)]
            for d, step in zip(pooled, k, strict=True):
                place[d] += step
            return read(value, *place)

        total = reduced(groups, [members[d] for d in pooled], member, f"{name}_total")
        return compute(groups, lambda *at: total(*at) / larger(prod(members), 1), f"the_{name}")

    # Where channels share statistics, each gets a copy, so that they can lie side by side.
    each = [shape[d] if count != 1 else count for d, count in enumerate(groups)]
    statistics, centred = {}, compute(shape, src, "values")
    if "M" not in flags:
        mean = statistics["mean"] = statistic("mean", centred)
        centre = compute(each, lambda *at: broadcast(mean, each, at), "centre")
        centred = compute(shape, lambda *at: src(*at) - broadcast(centre, shape, at), "centred")
    squares = compute(shape, lambda *at: let(centred(*at), lambda x: x * x), "squares")
    variance = statistics["variance"] = statistic("variance", squares)
    eps = number(problem, inputs, "eps")
    inverse = compute(groups, lambda *at: 1.0 / tirx.sqrt(variance(*at) + eps), "inverse")
    folds_scale = "C" in flags and groups[channel] not in (0, 1)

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
