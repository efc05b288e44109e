"""The gradients of attention, which recomputes its probabilities a block of queries at a time.

    P  = softmax(Q K scale + mask)              dV = P' dO
    dS = P (dO V' - rowsum(P dO V')) scale      dQ = dS K',  dK = Q' dS

Here are the two steps between the products. Tensors are [sample, head, query, key].
"""

from collections.abc import Mapping
from functools import partial
from math import inf

import numpy as np
from tvm import tirx

from tilewright.dsl.expr import Expr, Tensor, broadcast, compute, shape_of
from tilewright.dsl.expr.reductions import along
from tilewright.kernels import sdpa
from tilewright.kernels.bounds import Array, Bounds
from tilewright.kernels.expected import wide
from tilewright.kernels.expected_noise import Noise, settled
from tilewright.kernels.sdpa import causal_lag, scaled
from tilewright.problems.drivers.sdpa import Attention
from tilewright.problems.gradient import Gradient

_SCORES_AT_ONCE = 1 << 20


def logits(problem: Attention, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`last` has the last key that each query sees."""
    shape = shape_of(inputs["scores"])

    def logit(*at: Expr) -> Expr:
        x = scaled(problem, inputs, inputs["scores"](*at))
        if "mask" in inputs:
            x += broadcast(inputs["mask"], shape, at)
        if "last" in inputs:
            seen = at[3].astype("int32") <= inputs["last"](at[2])
            x = tirx.Select(seen, x, tirx.const(-inf, "float32"))
        return x

    return {"logits": compute(shape, logit, "result")}


def diff_scores(problem: Attention, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    p, diff_p = inputs["probabilities"], inputs["diff_probabilities"]
    shape = shape_of(p)
    mean = along(shape, [3], lambda *at: p(*at) * diff_p(*at), "mean")

    def value(*at: Expr) -> Expr:
        return scaled(problem, inputs, p(*at) * (diff_p(*at) - broadcast(mean, shape, at)))

    return {"diff_scores": compute(shape, value, "result")}


def examples(problem: Gradient[Attention], rng: np.random.Generator) -> dict[str, Array]:
    return sdpa.examples(problem.forward, rng)


def reference(problem: Gradient[Attention], inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    return settled(partial(_gradients, problem.forward, inputs), problem.attributes.fpmath)


def _gradients(p: Attention, inputs: Mapping[str, Array], noise: Noise) -> dict[str, Array]:
    q, k, v, do = (wide(inputs[name]) for name in ("query", "key", "value", "diff_dst"))
    dq, dk, dv = map(np.zeros_like, (q, k, v))
    (samples, heads, queries, _), keys = q.shape, k.shape[3]
    mask = np.broadcast_to(inputs.get("mask", 0.0), (samples, heads, queries, keys))
    step, behind = max(1, _SCORES_AT_ONCE // keys), causal_lag(p, keys)
    scale = np.asarray(inputs.get("sm_scale", p.scale)).item()
    for b, h, block in np.ndindex(samples, heads, -(-queries // step)):
        rows, own = (b, h, slice(block * step, (block + 1) * step)), (b, h * k.shape[1] // heads)
        x = noise.product(q[rows], k[own]) * scale + wide(mask[rows])
        if behind is not None:
            x[~np.tri(len(x), keys, block * step + behind, bool)] = -inf
        powers = np.exp(x - np.nan_to_num(x.max(1, keepdims=True), neginf=0))
        share = noise.stored(powers / np.maximum(1, powers.sum(1, keepdims=True)), p.src.type)
        diff = noise.product(do[rows], v[own].T)
        mean = noise.stored((share * diff).sum(1, keepdims=True))
        ds = noise.stored(share * (diff - mean) * scale, p.src.type)
        dq[rows] = noise.product(ds, k[own].T)
        dk[own] += noise.product(q[rows].T, ds)
        dv[own] += noise.product(share.T, do[rows])
    return {"diff_query": dq, "diff_key": dk, "diff_value": dv}
