"""The gradients of layer, group and batch normalization.

With g = scale * diff_dst, c = src - mean and r = 1 / sqrt(variance + eps), and averages over the
elements that share statistics:

    diff_src = r * (g - average(g) - c * r^2 * average(g * c))

Statistics that were given (G) are constants, which leaves r * g. RMS has no average(g).
"""

from collections.abc import Callable, Sequence
from math import prod

from tvm import tirx

from tilewright.dsl.expr import Expr, Tensor, broadcast, cast, compute, read
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.reductions import reduced
from tilewright.kernels.backward.layer import by_channel
from tilewright.kernels.normalization import grouping
from tilewright.kernels.parameters import number
from tilewright.problems.drivers.normalization import Normalization
from tilewright.problems.gradient import Gradient


def declare(problem: Gradient[Normalization]) -> Declaration:
    norm, inputs = problem.forward, placeholders(problem)
    (groups, dims, channel), shape = grouping(norm), norm.src.shape
    members = [size // count if count else 1 for size, count in zip(shape, groups, strict=True)]
    pooled, count = [d for d, size in enumerate(members) if size != 1], max(1, prod(members))
    # Where channels share statistics, each gets a copy, so that they can lie side by side.
    each = [shape[d] if n > 1 else n for d, n in enumerate(groups)]
    is_batch = norm.driver == "bnorm"

    def single(name: str, *at: Expr) -> Expr:
        return cast(read(inputs[name], *at), "float32")

    def shared(name: str, value: Callable[..., Expr]) -> Callable[..., Expr]:
        own = compute(groups, value, f"the_{name}")
        copies = compute(each, lambda *at: broadcast(own, each, at), f"each_{name}")
        return lambda *at: broadcast(copies, shape, at)

    def total(name: str, term: Callable[..., Expr]) -> Tensor:
        def member(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
            place = [i * members[d] if groups[d] > 1 else 0 for d, i in enumerate(at)]
            for d, step in zip(pooled, k, strict=True):
                place[d] += step
            return term(*place)

        return reduced(groups, [members[d] for d in pooled] or [1], member, name)

    def dy(*at: Expr) -> Expr:
        value, zero = single("diff_dst", *at), tirx.const(0, "float32")
        return tirx.Select(single("dst", *at) > 0, value, zero) if "dst" in inputs else value

    def scaled(value: Expr, at: Sequence[Expr]) -> Expr:
        return value * single("scale", at[channel]) if "scale" in inputs else value

    def g(*at: Expr) -> Expr:
        """A batch has one scale, which waits until after the sums."""
        return dy(*at) if is_batch else scaled(dy(*at), at)

    def statistic(name: str, at: Sequence[Expr]) -> Expr:
        return single(name, *(at[d] for d in dims))

    mean = shared("mean", lambda *at: statistic("mean", at)) if "mean" in inputs else None
    eps = number(norm, inputs, "eps")
    root = compute(groups, lambda *at: 1.0 / tirx.sqrt(statistic("variance", at) + eps), "r")
    inverse = shared("inverse", root)
    gain = shared("gain", lambda *at: scaled(root(*at), at)) if is_batch else inverse

    def centred(*at: Expr) -> Expr:
        return single("src", *at) - mean(*at) if mean else single("src", *at)

    sums, moments = total("sums", g), total("moments", lambda *at: g(*at) * centred(*at))
    offset = shared("offset", lambda *at: sums(*at) / count)
    slope = shared("slope", lambda *at: moments(*at) / count * root(*at) * root(*at))

    def to_src(*at: Expr) -> Expr:
        value = g(*at)
        if "G" not in norm.flags:
            value = (value - offset(*at) if mean else value) - slope(*at) * centred(*at)
        return value * gain(*at)

    def of_batch(name: str, value: Callable[..., Expr]) -> Tensor:
        table = compute(groups, value, f"{name}_table")
        return compute(shape[1:2], lambda c: read(table, 0, c, *[0] * len(shape[2:])), name)

    masked = compute(shape, dy, "masked")
    gradients = {"diff_src": compute(shape, to_src, "result"), "diff_src1": masked}
    if is_batch:
        gradients["diff_scale"] = of_batch("by_scale", lambda *at: moments(*at) * root(*at))
        gradients["diff_shift"] = of_batch("by_shift", sums)
    else:
        terms = compute(shape, lambda *at: dy(*at) * centred(*at) * inverse(*at), "terms")
        gradients["diff_scale"] = by_channel(terms, channel, "scale")
        gradients["diff_shift"] = by_channel(masked, channel, "shift")
    return Declaration(problem, {name: gradients[name] for name in problem.outputs})
