"""Scaled dot-product attention. A row that is wholly masked gives zeros."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import inf, log

import numpy as np
from tvm import tirx

from tilewright.dsl.expr import (
    Expr,
    Tensor,
    broadcast,
    cast,
    compute,
    guarded,
    index,
    read,
    type_of,
)
from tilewright.dsl.expr.declaration import Declaration, placeholders, summed
from tilewright.dsl.expr.quantization import dequantized, real
from tilewright.dsl.expr.reductions import along
from tilewright.kernels import expected
from tilewright.kernels.bounds import EPSILON, Array, Bounds
from tilewright.kernels.expected_activations import TINY
from tilewright.kernels.expected_sums import sum_error
from tilewright.problems.drivers.sdpa import Attention
from tilewright.problems.dtypes import DType

# Kernels may round the powers to a 16-bit query's type, as matrix instructions need them: by how
# much of themselves, and where they are denormal by how much of the greatest.
_POWER_ROUNDING = {DType.BF16: (2.0**-8, TINY), DType.F16: (2.0**-11, 2.0**-25)}
_SCORES_AT_ONCE = 1 << 20


def causal_lag(problem: Attention, keys: Expr) -> Expr | None:
    """Under a causal mask, query i sees keys up to i + lag."""
    surplus = keys - problem.src.shape[2]
    return {"causal_top_left": 0, "causal_bottom_right": surplus}.get(problem.mask)


def scaled(problem: Attention, inputs: Mapping[str, Tensor], score: Expr) -> Expr:
    """Unlike the operator `*`, this keeps the score when the scale is 0."""
    given = "sm_scale" in inputs
    scale = read(inputs["sm_scale"], 0) if given else tirx.const(problem.scale, type_of(score))
    return tirx.Mul(score, cast(scale, type_of(score)))


def declare(problem: Attention) -> Declaration:
    inputs = placeholders(problem)
    query, key, value = (dequantized(inputs, name) for name in ("query", "key", "value"))
    (*rows, depth), keys = problem.src.shape, problem.keys.shape[3]
    shape, group = (*rows, keys), rows[1] // problem.keys.shape[1]
    length = keys
    if problem.variable_keys:
        length = index(tirx.min(read(inputs["key_length"], 0), keys))
    lag, hidden = causal_lag(problem, length), tirx.const(-inf, "float32")

    def product(at: Sequence[Expr], d: Sequence[Expr]) -> Expr:
        b, h, i, j = at
        return real(read(query, b, h, i, *d)) * real(read(key, b, h // group, *d, j))

    scores = summed(shape, [depth], product, "scores")

    def logit(*at: Expr) -> Expr:
        x = scaled(problem, inputs, read(scores, *at))
        if "mask" in inputs:
            x += real(broadcast(inputs["mask"], shape, at))
        if lag is not None:
            x = tirx.Select(at[3] <= at[2] + lag, x, hidden)
        return tirx.Select(at[3] < length, x, hidden) if problem.variable_keys else x

    peak = along(shape, [3], logit, "peak", tirx.Max)

    def power(*at: Expr) -> Expr:
        return tirx.exp(
            logit(*at) - tirx.Max(tirx.min_value("float32"), broadcast(peak, shape, at))
        )

    powers = compute(shape, power, "powers")
    total = along(shape, [3], powers, "total")

    def weighted(at: Sequence[Expr], j: Sequence[Expr]) -> Expr:
        b, h, i, e = at
        in_use = j[0] < length if problem.variable_keys else None
        return read(powers, b, h, i, *j) * guarded(in_use, real(read(value, b, h // group, *j, e)))

    sums = summed(problem.dst.shape, [keys], weighted, "sums")

    def result(*at: Expr) -> Expr:
        # The peak adds 1 to the total, unless the whole row is masked.
        return read(sums, *at) / tirx.Max(tirx.const(1, "float32"), read(total, *at[:3], 0))

    return Declaration(problem, {"dst": compute(problem.dst.shape, result, "result")})


def examples(problem: Attention, _: np.random.Generator) -> dict[str, Array]:
    """A scale near the usual one, but not so near that a kernel could ignore it."""
    return {"sm_scale": np.array([0.75 * problem.scale])}


def reference(problem: Attention, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    query, key, value = (expected.dequantized(inputs, name) for name in ("query", "key", "value"))
    (samples, heads, queries, depth), keys = query.shape, key.shape[3]
    mask = np.broadcast_to(inputs.get("mask", 0.0), (samples, heads, queries, keys))
    keys = int(np.clip(inputs.get("key_length", keys), 0, keys).item())
    key, value, mask, lag = (
        key[..., :keys],
        value[:, :, :keys],
        mask[..., :keys],
        causal_lag(problem, keys),
    )
    step, group = max(1, _SCORES_AT_ONCE // max(1, keys)), heads // key.shape[1]
    scale = np.asarray(inputs.get("sm_scale", problem.scale)).item()
    result, error = np.zeros((2, *problem.dst.shape))

    @np.errstate(all="ignore")
    def fill(b: int, h: int) -> None:
        k, v = key[b, h // group] * scale, value[b, h // group]
        for first in range(0, queries, step):
            rows = b, h, slice(first, first + step)
            logits = query[rows] @ k
            if "mask" in inputs:
                logits += expected.wide(mask[rows])
            if lag is not None:
                logits[~np.tri(len(logits), keys, first + lag, bool)] = -inf
            sizes = np.abs(query[rows]) @ np.abs(k).max(1, keepdims=True, initial=0)
            result[rows], error[rows] = _attend(problem, logits, sum_error(depth) * sizes, v)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda head: fill(*head), np.ndindex(samples, heads)))
    return {"dst": Bounds.around(result, error)}


def _attend(problem: Attention, logits: Array, slack: Array, v: Array) -> tuple[Array, Array]:
    """The result for some rows, whose logits may be off by `slack`, and its error."""
    peak, keys = logits.max(1, keepdims=True, initial=-inf), max(1, len(v))
    peak[np.isneginf(peak)] = 0
    powers = np.exp(np.subtract(logits, peak, out=logits), out=logits)
    total = np.maximum(powers.sum(1, keepdims=True), 1)
    result, size = powers @ v / total, powers @ np.abs(v) / total
    slack = slack + 4 * EPSILON * (np.abs(peak) + 2 + log(keys)) + sum_error(keys)
    error = slack * (size + np.abs(result))
    relative, floor = _POWER_ROUNDING.get(problem.src.type, (0, TINY))
    if relative:
        error += relative * np.minimum(size, 4 * np.sqrt(np.square(powers) @ np.square(v)) / total)
    return result, error + floor * np.abs(v).sum(0) / total
