"""Scaled dot-product attention. A row that is wholly masked gives zeros."""

from collections.abc import Mapping, Sequence
from math import inf

from tvm import tirx

from tilewright.dsl.expr import (
    Expr,
    Position,
    Tensor,
    broadcast,
    cast,
    compute,
    guarded,
    index,
    read,
    shape_of,
    type_of,
)
from tilewright.dsl.expr.declaration import Declaration, placeholders, summed
from tilewright.dsl.expr.quantization import dequantized, real
from tilewright.dsl.expr.random import hashed
from tilewright.dsl.expr.reductions import along
from tilewright.problems.drivers.sdpa import AttentionProblem


def causal_offset(problem: AttentionProblem, keys: Position) -> Position | int | None:
    """Under a causal mask, query i sees keys up to i + offset."""
    if problem.mask == "causal_bottom_right":
        return keys - problem.src.shape[2]
    return 0 if problem.mask == "causal_top_left" else None


def scaled(problem: AttentionProblem, inputs: Mapping[str, Tensor], score: Expr) -> Expr:
    """Unlike the operator `*`, this keeps the score when the scale is 0."""
    given = "sm_scale" in inputs
    scale = read(inputs["sm_scale"], 0) if given else tirx.const(problem.scale, type_of(score))
    return tirx.Mul(score, cast(scale, type_of(score)))


def row_of(problem: AttentionProblem, at: Sequence[Expr]) -> Expr:
    """A query's number among those of all samples and heads."""
    _, heads, queries, _ = problem.src.shape
    return (at[0] * heads + at[1]) * queries + at[2]


def dropped(inputs: Mapping[str, Tensor], x: Expr, row: Expr, key: Expr) -> Expr:
    """Under dropout, `x` times 0 or 1 / (1 - p), as is drawn for that row and key."""
    if "dropout_seed" not in inputs:
        return x
    seed, offset, p = (read(inputs[f"dropout_{n}"], 0) for n in ("seed", "offset", "probability"))
    is_kept = hashed(seed, offset, row, key) >= cast(p * 2.0**24, "int32")
    return x * tirx.Select(is_kept, 1.0 / (1.0 - p), tirx.const(0, "float32"))


def declare(problem: AttentionProblem) -> Declaration:
    return Declaration(problem, {"dst": attention(problem, placeholders(problem))[0]})


def attention(problem: AttentionProblem, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The result, and the probabilities before any dropout."""
    query, key, value = (dequantized(inputs, name) for name in ("query", "key", "value"))
    (*rows, head_size), keys = problem.src.shape, problem.keys.shape[3]
    shape, group = (*rows, keys), rows[1] // problem.keys.shape[1]
    length = index(keys)
    if problem.variable_keys:
        length = index(tirx.min(read(inputs["key_length"], 0), keys))
    offset, hidden = causal_offset(problem, length), tirx.const(-inf, "float32")

    def product(at: Sequence[Expr], d: Sequence[Expr]) -> Expr:
        b, h, i, j = at
        return real(read(query, b, h, i, *d)) * real(read(key, b, h // group, *d, j))

    scores = summed(shape, [head_size], product, "scores")

    def logit(*at: Expr) -> Expr:
        x = scaled(problem, inputs, read(scores, *at))
        if "mask" in inputs:
            x += real(broadcast(inputs["mask"], shape, at))
        if offset is not None:
            x = tirx.Select(at[3] <= at[2] + offset, x, hidden)
        return tirx.Select(at[3] < length, x, hidden) if problem.variable_keys else x

    row_max = along(shape, [3], logit, "peak", tirx.Max)

    def power(*at: Expr) -> Expr:
        return tirx.exp(
            logit(*at) - tirx.Max(tirx.min_value("float32"), broadcast(row_max, shape, at))
        )

    exponentials = compute(shape, power, "powers")
    total = along(shape, [3], exponentials, "total")

    def weighted(at: Sequence[Expr], j: Sequence[Expr]) -> Expr:
        b, h, i, e = at
        in_use = j[0] < length if problem.variable_keys else None
        weight = dropped(inputs, read(exponentials, b, h, i, *j), row_of(problem, at), j[0])
        return weight * guarded(in_use, real(read(value, b, h // group, *j, e)))

    sums = summed(problem.dst.shape, [keys], weighted, "sums")

    def normalized(x: Tensor, name: str) -> Tensor:
        # The row's maximum adds 1 to the total, unless the whole row is masked.
        def share(*at: Expr) -> Expr:
            return read(x, *at) / tirx.Max(tirx.const(1, "float32"), read(total, *at[:3], 0))

        return compute(shape_of(x), share, name)

    return normalized(sums, "result"), normalized(exponentials, "probabilities")
