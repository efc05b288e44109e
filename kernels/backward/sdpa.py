"""The gradients of attention, which recomputes its probabilities a block of queries at a time.

    P  = softmax(Q K scale + mask)              dV = P' dO
    dS = P (dO V' - rowsum(P dO V')) scale      dQ = dS K',  dK = Q' dS

Here are the two steps between the products. Tensors are [sample, head, query, key].
"""

from collections.abc import Mapping
from math import inf

from tvm import tirx

from tilewright.dsl.expr import Expr, Tensor, broadcast, compute, shape_of
from tilewright.dsl.expr.reductions import along
from tilewright.kernels.sdpa import scaled
from tilewright.problems.drivers.sdpa import AttentionProblem


def logits(problem: AttentionProblem, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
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


def diff_scores(problem: AttentionProblem, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    p, diff_p = inputs["probabilities"], inputs["diff_probabilities"]
    shape = shape_of(p)
    mean = along(shape, [3], lambda *at: p(*at) * diff_p(*at), "mean")

    def value(*at: Expr) -> Expr:
        return scaled(problem, inputs, p(*at) * (diff_p(*at) - broadcast(mean, shape, at)))

    return {"diff_scores": compute(shape, value, "result")}
