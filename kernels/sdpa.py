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
from tilewright.dsl.patterns.matching import unguarded
from tilewright.kernels.sequences import Batch
from tilewright.problems.drivers.sdpa import AttentionProblem


def causal_offset(
    problem: AttentionProblem,
    keys: Position,
    rows: tuple[Position | int, Position | int] | None = None,
) -> Position | int | None:
    """Under a causal mask, query i of a sequence's `rows` sees keys up to i + offset."""
    first, end = rows or (0, problem.src.shape[2])
    if problem.mask == "causal_bottom_right":
        return keys - end
    return -first if problem.mask == "causal_top_left" else None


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
    inputs = placeholders(problem)
    batch = Batch(problem, inputs)
    result, _ = attention(problem, inputs, batch)
    return Declaration(problem, {"dst": result}, scatters=[*batch.appended()])


def attention(
    problem: AttentionProblem, inputs: Mapping[str, Tensor], given: Batch | None = None
) -> tuple[Tensor, Tensor]:
    """The result, and the probabilities before any dropout."""
    query, key, value = (dequantized(inputs, name) for name in ("query", "key", "value"))
    (*rows, head_size), keys = problem.src.shape, problem.capacity
    shape, group = (*rows, keys), rows[1] // problem.keys.shape[1]
    batch, hidden = given or Batch(problem, inputs), tirx.const(-inf, "float32")

    def product(at: Sequence[Expr], d: Sequence[Expr]) -> Expr:
        b, h, i, j = at
        return real(read(query, b, h, i, *d)) * batch.element(key, "key", b, i, (h // group, j, *d))

    scores = summed(shape, [head_size], product, "scores")

    def logit(*at: Expr) -> Expr:
        x = scaled(problem, inputs, read(scores, *at))
        if "mask" in inputs:
            x += real(broadcast(inputs["mask"], shape, at))
        b, _, i, j = at
        length = batch.length(b, i)
        offset = causal_offset(problem, index(keys) if length is None else length, batch.rows(i))
        if offset is not None:
            x = tirx.Select(j <= i + offset, x, hidden)
        return x if length is None else tirx.Select(j < length, x, hidden)

    row_max = along(shape, [3], logit, "peak", tirx.Max)

    def power(*at: Expr) -> Expr:
        return tirx.exp(
            logit(*at) - tirx.Max(tirx.min_value("float32"), broadcast(row_max, shape, at))
        )

    exponentials = compute(shape, power, "powers")
    total = along(shape, [3], exponentials, "total")

    def weighted(at: Sequence[Expr], j: Sequence[Expr]) -> Expr:
        b, h, i, e = at
        length, x = batch.length(b, i), batch.element(value, "value", b, i, (h // group, *j, e))
        weight = dropped(inputs, read(exponentials, b, h, i, *j), row_of(problem, at), j[0])
        return weight * guarded(None if length is None else j[0] < length, unguarded(x)[1])

    sums = summed(problem.dst.shape, [keys], weighted, "sums")

    def normalized(x: Tensor, name: str) -> Tensor:
        # The row's maximum adds 1 to the total, unless the whole row is masked.
        def share(*at: Expr) -> Expr:
            return read(x, *at) / tirx.Max(tirx.const(1, "float32"), read(total, *at[:3], 0))

        return compute(shape_of(x), share, name)

    return normalized(sums, "result"), normalized(exponentials, "probabilities")
