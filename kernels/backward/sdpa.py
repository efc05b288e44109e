"""The gradients of attention, which recomputes its probabilities.

    P  = softmax(Q K scale + mask)              dV = P' dO
    dS = P (dO V' - rowsum(P dO V')) scale      dQ = dS K',  dK = Q' dS

Dropout multiplies the P of dV, and dO V'. `declare` has the whole. The rest are the steps between
the products, for a composite kernel. Tensors are [sample, head, query, key].
"""

from collections.abc import Mapping, Sequence
from math import inf

from tvm import tirx

from tilewright.dsl.expr import Expr, Tensor, broadcast, compute, read, shape_of
from tilewright.dsl.expr.declaration import Declaration, placeholders, summed
from tilewright.dsl.expr.reductions import along
from tilewright.kernels.sdpa import attention, dropped, row_of, scaled
from tilewright.problems.drivers.sdpa import AttentionProblem
from tilewright.problems.gradient import Gradient


def declare(problem: Gradient[AttentionProblem]) -> Declaration:
    forward, inputs = problem.forward, placeholders(problem)
    q, k, v, do = (inputs[name] for name in ("query", "key", "value", "diff_dst"))
    dst, p = attention(forward, inputs)
    _, heads, queries, keys = shape = shape_of(p)
    group = heads // forward.keys.shape[1]

    def product(at: Sequence[Expr], e: Sequence[Expr]) -> Expr:
        b, h, i, j = at
        return read(do, b, h, i, *e) * read(v, b, h // group, j, *e)

    diff_p = summed(shape, forward.dst.shape[3:], product, "diff_probabilities")
    mean = along(forward.dst.shape, [3], lambda *at: read(do, *at) * read(dst, *at), "mean")

    def kept(x: Tensor, *at: Expr) -> Expr:
        return dropped(inputs, read(x, *at), row_of(forward, at), at[3])

    def diff_score(*at: Expr) -> Expr:
        return scaled(forward, inputs, read(p, *at) * (kept(diff_p, *at) - read(mean, *at[:3], 0)))

    ds = compute(shape, diff_score, "diff_scores")
    weights = compute(shape, lambda *at: kept(p, *at), "weights")

    def of_query(at: Sequence[Expr], j: Sequence[Expr]) -> Expr:
        b, h, i, d = at
        return read(ds, b, h, i, *j) * read(k, b, h // group, d, *j)

    def of_key(at: Sequence[Expr], row: Sequence[Expr]) -> Expr:
        (b, s, d, j), (g, i) = at, row
        return read(ds, b, s * group + g, i, j) * read(q, b, s * group + g, i, d)

    def of_value(at: Sequence[Expr], row: Sequence[Expr]) -> Expr:
        (b, s, j, e), (g, i) = at, row
        return read(weights, b, s * group + g, i, j) * read(do, b, s * group + g, i, e)

    outputs = {
        "diff_query": summed(forward.src.shape, [keys], of_query, "query_sums"),
        "diff_key": summed(forward.keys.shape, [group, queries], of_key, "key_sums"),
        "diff_value": summed(forward.values.shape, [group, queries], of_value, "value_sums"),
    }
    return Declaration(problem, outputs)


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


def weights(inputs: Mapping[str, Tensor], name: str = "probabilities") -> dict[str, Tensor]:
    """An input after dropout. `rows` has the number of each query."""
    x, shape = inputs[name], shape_of(inputs[name])

    def value(*at: Expr) -> Expr:
        return dropped(inputs, x(*at), broadcast(inputs["rows"], shape, at), at[3])

    return {"weights": compute(shape, value, "weights") if "rows" in inputs else x}


def diff_scores(problem: AttentionProblem, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    p, diff_p = inputs["probabilities"], weights(inputs, "diff_probabilities")["weights"]
    shape = shape_of(p)
    mean = along(shape, [3], lambda *at: p(*at) * diff_p(*at), "mean")

    def value(*at: Expr) -> Expr:
        return scaled(problem, inputs, p(*at) * (diff_p(*at) - broadcast(mean, shape, at)))

    return {"diff_scores": compute(shape, value, "result")}
