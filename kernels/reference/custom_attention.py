"""The plain loops of a user's attention: for some of its rows, with what 16 bits may cost each."""

from collections.abc import Sequence
from math import gcd, prod

from tvm import tirx

from tilewright.dsl.expr import (
    Expr,
    Tensor,
    cast,
    compute,
    element,
    index,
    inline,
    is_reduction,
    map_reads,
    read,
    reads_in,
    shape_of,
    substitute,
    term_in,
    type_of,
    unflatten,
)
from tilewright.dsl.expr.declaration import Declaration, summed
from tilewright.dsl.expr.reductions import extents_of
from tilewright.kernels.reference.sdpa import POWER_ROUNDING
from tilewright.problems.drivers.sdpa import AttentionProblem

SLACK = "the slack"
"""The name of an added output: how far off each result may be, or -1 if it is not computed."""
_MOST_TERMS, _FEWEST_ROWS = 1 << 28, 64


def some_rows(declaration: Declaration, like: AttentionProblem) -> dict[str, Tensor]:
    """The output and its `SLACK`. Of a large problem, only every so many rows are computed."""
    ((name, output),), rows = declaration.outputs.items(), like.dst.shape[:3]
    scores, *_ = reductions = list(filter(is_reduction, declaration.tensors()))
    (sums,) = (t for t in reductions[2:] if isinstance(inline(term_in(t.op.body[0])), tirx.Mul))
    terms = like.capacity * (like.src.shape[3] + like.dst.shape[3])
    step = max(1, prod(rows) // max(_MOST_TERMS // terms, _FEWEST_ROWS))
    while gcd(step, rows[2]) > 1:  # Each head then has its sample at other queries.
        step += 1
    sampled: dict[Tensor, Tensor] = {}

    def sample(tensor: Tensor) -> Tensor:
        def value(n: Expr, x: Expr) -> Expr:
            def own_row(source: Tensor, at: list[Expr]) -> Expr | None:
                return sample(source)(n, at[3]) if source in softmax else None

            return map_reads(element(tensor, [*unflatten(n * step, rows), x]), own_row)

        if tensor not in sampled:
            shape = -(-prod(rows) // step), shape_of(tensor)[3]
            sampled[tensor] = compute(shape, value, f"{tensor.name}_sample")
        return sampled[tensor]

    softmax = [scores]
    for tensor in declaration.tensors():
        if tensor != scores and any(source in softmax for source in tensor.op.input_tensors):
            softmax.append(tensor)

    def square(at: Sequence[Expr], j: Sequence[Expr]) -> Expr:
        whole = element(sample(sums), at)
        term = substitute(term_in(whole), dict(zip(extents_of(whole), j, strict=True)))
        return term * term

    squares = summed(shape_of(sample(sums)), [like.capacity], square, "squares")
    rounding = POWER_ROUNDING.get(like.src.type, (0.0,))[0]

    def row_of(at: list[Expr]) -> Expr:
        return (at[0] * rows[1] + at[1]) * rows[2] + at[2]

    def result(at: tuple[Expr, ...], deviations: float = 0) -> Expr:
        def moved(source: Tensor, where: list[Expr]) -> Expr | None:
            if source not in softmax:
                return None
            x = read(sample(source), n := row_of(where) // step, where[3])
            is_moved = source == sums and deviations
            return x + tirx.sqrt(read(squares, n, where[3])) * deviations if is_moved else x

        return map_reads(inline(output(*at)), moved)

    def slack(*at: Expr) -> Expr:
        real = str(sums.dtype)
        usual, *ends = (cast(result(at, n * rounding), real) for n in (0, -4, 4))
        where = next(where for t, where in reads_in(inline(output(*at))) if t == sums)
        gap = tirx.Max(*(tirx.abs(end - usual) for end in ends))
        return tirx.Select(tirx.EQ(row_of(where) % step, index(0)), gap, cast(-1, type_of(gap)))

    shape = shape_of(output)
    return {
        name: compute(shape, lambda *at: result(at), name),
        SLACK: compute(shape, slack, "slack"),
    }
