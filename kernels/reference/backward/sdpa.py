"""The gradients of attention."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from tilewright.kernels.reference.bounds import Array, Bounds, wide
from tilewright.kernels.reference.noise import Noise, settled
from tilewright.kernels.reference.sdpa import dropout_factors, hide_later_keys
from tilewright.problems.drivers.sdpa import AttentionProblem
from tilewright.problems.gradient import Gradient

_SCORES_AT_ONCE = 1 << 20


def reference(
    problem: Gradient[AttentionProblem], inputs: Mapping[str, Array]
) -> dict[str, Bounds]:
    return settled(partial(_gradients, problem.forward, inputs), problem.attributes.fpmath)


def _gradients(p: AttentionProblem, inputs: Mapping[str, Array], noise: Noise) -> dict[str, Array]:
    q, k, v, do = (wide(inputs[name]) for name in ("query", "key", "value", "diff_dst"))
    dq, dk, dv = map(np.zeros_like, (q, k, v))
    (samples, heads, queries, _), keys = q.shape, k.shape[3]
    mask = np.broadcast_to(inputs.get("mask", 0.0), (samples, heads, queries, keys))
    step = max(1, _SCORES_AT_ONCE // keys)
    scale = np.asarray(inputs.get("sm_scale", p.scale)).item()
    for b, h, block in np.ndindex(samples, heads, -(-queries // step)):
        rows, own = (b, h, slice(block * step, (block + 1) * step)), (b, h * k.shape[1] // heads)
        x = noise.product(q[rows], k[own]) * scale + wide(mask[rows])
        hide_later_keys(p, x, block * step)
        powers = np.exp(x - np.nan_to_num(x.max(1, keepdims=True), neginf=0))
        share = noise.stored(powers / np.maximum(1, powers.sum(1, keepdims=True)), p.src.type)
        factors = dropout_factors(p, inputs, (b, h, block * step), x.shape)
        diff = noise.product(do[rows], v[own].T) * factors
        mean = noise.stored((share * diff).sum(1, keepdims=True))
        ds = noise.stored(share * (diff - mean) * scale, p.src.type)
        dq[rows] = noise.product(ds, k[own].T)
        dk[own] += noise.product(q[rows].T, ds)
        dv[own] += noise.product((share * factors).T, do[rows])
    return {"diff_query": dq, "diff_key": dk, "diff_value": dv}
