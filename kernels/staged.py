"""What follows an f32 result: dropout, post-ops, computed scales and stochastic rounding."""

from collections.abc import Mapping, Sequence
from math import floor, log2, prod

import ml_dtypes
import numpy as np
from tvm import tirx

from tilewright import kernels
from tilewright.dsl.cpu.codecs import bits_as
from tilewright.dsl.expr import Expr, Tensor, compute, index, let, read
from tilewright.dsl.expr.activations import activation
from tilewright.dsl.expr.extremes import maximum
from tilewright.dsl.expr.post_ops import finished
from tilewright.dsl.expr.random import uniform
from tilewright.dsl.expr.reductions import reduced
from tilewright.kernels import expected
from tilewright.kernels.bounds import Array, Bounds
from tilewright.problems.dtypes import DType
from tilewright.problems.staged import Staged, computed_scales
from tilewright.problems.tensor import Layout

_LEAST_SCALE, _GREATEST_SCALE = 0.125, 448.0  # oneDNN's limits under dynamic_fp
_ROUNDING_STREAM = 2**30  # an offset that keeps these numbers apart from dropout's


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
        return activation("clip", peak(*at) / top, _LEAST_SCALE, _GREATEST_SCALE)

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
            tirx.const(_ROUNDING_STREAM, "uint64"),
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


def examples(problem: Staged, rng: np.random.Generator) -> dict[str, Array]:
    made = {
        n: rng.integers(2**63, size=1) for n in ("dropout_seed", "dropout_offset", "rounding_seed")
    }
    dropout = problem.attributes.dropout
    return made | {"dropout_probability": np.array([(dropout and dropout.probability) or 0.5])}


def reference(problem: Staged, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    early = {name: inputs[name] for name in problem.first.inputs}
    x, dst, outputs = kernels.reference(problem.first, early)["dst"], problem.whole.dst, {}
    x = x.map(lambda v: v)
    positions = inputs.get("positions")  # in the whole, if this is a piece of a larger problem
    if positions is None:
        positions = np.arange(prod(dst.shape)).reshape(dst.shape)
    if problem.attributes.dropout:
        share = float(inputs["dropout_probability"].item())
        chance = _uniform(inputs["dropout_seed"].item(), inputs["dropout_offset"].item(), positions)
        x = x.map(lambda v: np.where(chance >= share, v / (1 - np.float64(share)), 0), ulps=4)
        outputs["dropout_mask"] = Bounds.around(expected.wide(chance >= share))
    x = expected.finished(problem, inputs, x)
    if computed_scales(problem.attributes):
        outputs["dst_scales"], x = _scaled(problem, x)
    if "rounding_seed" in inputs:
        chance = _uniform(inputs["rounding_seed"].item(), _ROUNDING_STREAM, positions)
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
        return expected.wide(np.clip(peak / top, _LEAST_SCALE, _GREATEST_SCALE).astype(spec.dtype))

    least, greatest = np.maximum(np.maximum(x.low, -x.high), 0), np.maximum(-x.low, x.high)
    found = scale(np.abs(x.value), 1), scale(least, 1 - 2.0**-22), scale(greatest, 1 + 2.0**-22)
    usual, *ends = (expected.spread(each, dst.shape) for each in found)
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
