"""What follows an f32 result: dropout, post-ops, computed scales and stochastic rounding."""

from collections.abc import Mapping, Sequence
from math import floor, log2

import ml_dtypes
from tvm import tirx

from tilewright.dsl.cpu.codecs import bits_as
from tilewright.dsl.expr import Expr, Tensor, compute, index, let, read
from tilewright.dsl.expr.activations import activation
from tilewright.dsl.expr.extremes import maximum
from tilewright.dsl.expr.post_ops import finished
from tilewright.dsl.expr.random import uniform
from tilewright.dsl.expr.reductions import reduced
from tilewright.problems.dtypes import DType
from tilewright.problems.staged import ROUNDING_STREAM, SCALE_LIMITS, Staged, computed_scales
from tilewright.problems.tensor import Layout


def scales(problem: Staged, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """From the `first` result, those that bring each group's largest value to the top of dst."""
    rule = computed_scales(problem.attributes)
    assert rule is not None
    values, shape = _values(problem, inputs), problem.outputs["dst_scales"].shape
    top = float(ml_dtypes.finfo(problem.whole.dst.dtype).max)

    def size(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
        within = (i * group + step for i, group, step in zip(at[-2:], rule.groups, k, strict=True))
        return tirx.abs(values(*at[:-2], *within))

    peak = reduced(shape, rule.groups, size, "peak", maximum)

    def scale(*at: Expr) -> Expr:
        if rule.rule == "mx":  # Storing it keeps only the exponent.
            return peak(*at) * 2.0 ** -floor(log2(top))
        return activation("clip", peak(*at) / top, *SCALE_LIMITS)

    return {"dst_scales": compute(shape, scale, "scales")}


def results(problem: Staged, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """dst and the mask. Computed scales are among the inputs by now, as they were stored."""
    dst, values = problem.whole.dst, _values(problem, inputs)

    def value(*at: Expr) -> Expr:
        x = values(*at)
        if computed_scales(problem.attributes):
            top = float(ml_dtypes.finfo(dst.dtype).max)
            x = activation("clip", x, -top, top)
        if "rounding_seed" not in inputs:
            return x
        chance = uniform(
            read(inputs["rounding_seed"], 0),
            tirx.const(ROUNDING_STREAM, "uint64"),
            _at(problem, at),
        )
        return let(x, lambda x: _rounded(x, dst.type, chance))

    outputs = {"dst": compute(dst.shape, value, "rounded")}
    if "dropout_mask" in problem.outputs:
        outputs["dropout_mask"] = compute(
            dst.shape, lambda *at: tirx.Select(_is_kept(problem, inputs, at), 1, 0), "mask"
        )
    return outputs


def _values(problem: Staged, inputs: Mapping[str, Tensor]) -> Tensor:
    def value(*at: Expr) -> Expr:
        x = inputs["first"](*at)
        if not problem.attributes.dropout:
            return x
        kept = x * (1.0 / (1.0 - read(inputs["dropout_probability"], 0)))
        return tirx.Select(_is_kept(problem, inputs, at), kept, tirx.const(0, "float32"))

    return finished(problem, inputs, value)


def _at(problem: Staged, at: Sequence[Expr]) -> Expr:
    """An element's place in row-major order, so that layouts and threads do not change results."""
    return index(Layout.dense(problem.whole.dst.shape).offset(at))


def _is_kept(problem: Staged, inputs: Mapping[str, Tensor], at: Sequence[Expr]) -> Expr:
    seed, offset, share = (
        read(inputs[f"dropout_{n}"], 0) for n in ("seed", "offset", "probability")
    )
    return uniform(seed, offset, _at(problem, at)) >= share


def _rounded(x: Expr, type: DType, chance: Expr) -> Expr:
    """One of the two neighbours that the type holds; the nearer is the likelier."""
    info = ml_dtypes.finfo(type.numpy)
    exponent = tirx.min(tirx.max((bits_as("int32", x) >> 23) & 255, info.minexp + 127), 254)

    def in_steps(step: Expr) -> Expr:
        below = tirx.floor(x / step)
        return tirx.Select(chance < x / step - below, below + 1.0, below) * step

    return let(bits_as("float32", exponent << 23) * 2.0**-info.nmant, in_steps)
