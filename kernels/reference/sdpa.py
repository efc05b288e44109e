"""Scaled dot-product attention."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from math import inf, log

import numpy as np

from tilewright.kernels.reference.attributes import dequantized
from tilewright.kernels.reference.bounds import EPSILON, TINY, Array, Bounds, sum_error, wide
from tilewright.kernels.reference.sequences import each_alone
from tilewright.kernels.reference.sums import FP8_SUM_ERROR
from tilewright.problems.drivers.sdpa import AttentionProblem
from tilewright.problems.dtypes import DType
from tilewright.problems.tensor import Shape

# Kernels may round the probabilities to a 16-bit query's type, as matrix instructions need them:
# by how much of themselves, and where they are denormal by how much of the greatest.
POWER_ROUNDING = {DType.BF16: (2.0**-8, TINY), DType.F16: (2.0**-11, 2.0**-25)}
_TF32_PRODUCT = 2 * 2.0**-11  # Both of its factors are rounded to nearest.
_SCORES_AT_ONCE = 1 << 20


def hide_later_keys(problem: AttentionProblem, logits: Array, first: int) -> None:
    """Applies any causal mask to the rows of the queries from `first` on."""
    if problem.mask.startswith("causal"):
        offset = logits.shape[1] - problem.src.shape[2] if problem.mask.endswith("right") else 0
        logits[~np.tri(len(logits), logits.shape[1], first + offset, bool)] = -inf


def dropout_factors(
    problem: AttentionProblem,
    inputs: Mapping[str, Array],
    first: tuple[int, int, int],
    shape: Shape,
) -> Array | float:
    """What multiplies the probabilities of some rows, from a sample, head and query on."""
    if not problem.attributes.dropout:
        return 1.0
    seed, offset = (inputs[f"dropout_{name}"].astype(np.uint64) for name in ("seed", "offset"))
    key = (seed * np.uint64(0xBF58476D1CE4E5B9) + offset + 1) * np.uint64(0x94D049BB133111EB)
    rows = np.arange(shape[0])[:, None] + np.ravel_multi_index(first, problem.src.shape[:3])
    starts = _murmur(rows.astype(np.uint32) ^ key.astype(np.uint32))
    starts ^= starts >> 16
    steps = np.arange(shape[1], dtype=np.uint32) * np.uint32(0x9E3779B9)
    drawn = _murmur((starts + steps) ^ (key >> 32).astype(np.uint32)) >> 8
    share = wide(inputs["dropout_probability"])
    return np.where(drawn >= np.trunc(share * 2**24), 1 / (1 - share), 0)


def _murmur(x: Array) -> Array:
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    return np.asarray((x ^ x >> 13) * np.uint32(0xC2B2AE35))


def reference(problem: AttentionProblem, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    if problem.by_sequence:
        return each_alone(problem, inputs, reference)
    query, key, value = (dequantized(inputs, name) for name in ("query", "key", "value"))
    (samples, heads, queries, head_size), keys = query.shape, key.shape[3]
    mask = np.broadcast_to(inputs.get("mask", 0.0), (samples, heads, queries, keys))
    keys = int(np.clip(inputs.get("key_length", keys), 0, keys).item())
    key, value, mask = key[..., :keys], value[:, :, :keys], mask[..., :keys]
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
                logits += wide(mask[rows])
            hide_later_keys(problem, logits, first)
            sizes = np.abs(query[rows]) @ np.abs(k).max(1, keepdims=True, initial=0)
            slack = sum_error(head_size) * sizes + _product_error(problem, query[rows], k)
            factors = dropout_factors(problem, inputs, (b, h, first), logits.shape)
            result[rows], error[rows] = _attend(problem, logits, slack, v, factors)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda head: fill(*head), np.ndindex(samples, heads)))
    return {"dst": Bounds.around(result, error)}


def _is_relaxed_fp8(problem: AttentionProblem) -> bool:
    fp8 = all(spec.type.startswith("f8") for spec in (problem.src, problem.keys, problem.values))
    return fp8 and problem.attributes.acc_mode in ("relaxed", "any")


def _takes_tf32(problem: AttentionProblem) -> bool:
    return problem.src.type is DType.F32 and problem.attributes.fpmath in ("tf32", "any")


def _product_error(problem: AttentionProblem, q: Array, k: Array) -> Array | float:
    """The most that a row's scores lose, as a matmul's may, to tf32 or to sums of fp8."""
    if not (_takes_tf32(problem) or _is_relaxed_fp8(problem)):
        return 0.0
    norm = np.sqrt(np.square(q) @ np.square(k))
    if _takes_tf32(problem):
        error = _TF32_PRODUCT * np.minimum(np.abs(q) @ np.abs(k), 4 * norm)
    else:
        error = FP8_SUM_ERROR * (norm + np.abs(q @ k) / 2)
    return np.asarray(error.max(1, keepdims=True, initial=0))


def _attend(
    problem: AttentionProblem, logits: Array, slack: Array, v: Array, factors: Array | float
) -> tuple[Array, Array]:
    """The result for some rows, whose logits may be off by `slack`, and its error."""
    row_max, keys = logits.max(1, keepdims=True, initial=-inf), max(1, len(v))
    row_max[np.isneginf(row_max)] = 0
    probabilities = np.exp(np.subtract(logits, row_max, out=logits), out=logits)
    total = np.maximum(probabilities.sum(1, keepdims=True), 1)
    probabilities *= factors
    result, size = probabilities @ v / total, probabilities @ np.abs(v) / total
    slack = slack + 4 * EPSILON * (np.abs(row_max) + 2 + log(keys)) + sum_error(keys)
    error = slack * (size + np.abs(result))
    type = DType.F16 if _is_relaxed_fp8(problem) else problem.src.type
    relative, floor = POWER_ROUNDING.get(type, (_TF32_PRODUCT * _takes_tf32(problem), TINY))
    if relative:
        error += relative * np.minimum(
            size, 4 * np.sqrt(np.square(probabilities) @ np.square(v)) / total
        )
    return result, error + floor * np.abs(v).sum(0) / total
