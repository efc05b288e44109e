"""Matmul with a sparse operand. Whatever its indices hold, every read stays within its tensor."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod

from tvm import tirx

from tilewright.dsl.expr import Expr, Tensor, broadcast, cast, compute, expect, guarded, index, read
from tilewright.dsl.expr.declaration import Declaration, placeholders, summed
from tilewright.dsl.expr.post_ops import biased, finished
from tilewright.problems.drivers.sparse import Sparse


def declare(problem: Sparse) -> Declaration:
    inputs, shape = placeholders(problem), problem.outputs["dst"].shape
    name, (rows, width) = problem.encoding.operand, problem.matrix.shape
    starts = _starts(problem, inputs)
    columns = inputs[f"{name}_indices" if problem.encoding.form == "csr" else f"{name}_col"]

    def entry(row: Expr, q: Expr) -> tuple[Expr, Expr, Expr]:
        """Whether a row has an entry q, and its column and value."""
        first = index(read(starts, row))
        column = _within(read(columns, first + q), width - 1)
        exists = q < index(read(starts, row + 1)) - first
        return exists, index(column), read(inputs[f"{name}_data"], first + q)

    def gathered(at: Sequence[Expr], over: Sequence[Expr]) -> Expr:
        exists, k, value = entry(at[0], over[0])
        return guarded(exists, _times(value, read(inputs["wei"], k, at[1])))

    def scattered(at: Sequence[Expr], over: Sequence[Expr]) -> Expr:
        exists, j, value = entry(*over)
        product = _times(value, read(inputs["src"], at[0], over[0]))
        return guarded(exists, guarded(tirx.EQ(j, at[1]), product))

    over = [width] if name == "src" else [rows, width]
    total = summed(shape, over, gathered if name == "src" else scattered)

    def value(*at: Expr) -> Expr:
        return biased(inputs, read(total, *at), lambda bias: broadcast(bias, shape, at))

    return Declaration(problem, {"dst": finished(problem, inputs, value)})


def _times(a: Expr, b: Expr) -> Expr:
    return a * b if a.ty == b.ty else cast(a, "float32") * cast(b, "float32")


def _within(value: Expr, greatest: Expr | int) -> Expr:
    return tirx.max(tirx.min(value, greatest), 0)


def _starts(problem: Sparse, inputs: Mapping[str, Tensor]) -> Tensor:
    """The first entry of each row, and the end of the last. Under COO, a search finds it."""
    name, rows = problem.encoding.operand, problem.matrix.shape[0]
    count = read(inputs[f"{name}_count"], 0)

    if problem.encoding.form == "csr":
        return compute([rows + 1], lambda i: _within(inputs[f"{name}_indptr"](i), count), "starts")

    def refined(before: Tensor | None, step: int, row: Expr) -> Expr:
        """Try the next seven places, `step` apart."""
        wanted, found = (
            cast(row, "int32"),
            tirx.const(0, "int32") if before is None else before(row),
        )
        ends = (index(found) + (i * step - 1) for i in range(1, 8))
        rows = (
            guarded(end < index(count), read(inputs[f"{name}_row"], end), wanted) for end in ends
        )
        return found + sum(tirx.Select(each < wanted, step, 0) for each in rows)

    starts = None
    digits = -(-min(prod(problem.matrix.shape), 2**31 - 1).bit_length() // 3)
    for digit in reversed(range(digits)):
        starts = compute([rows + 1], partial(refined, starts, 8**digit), f"starts{digit or ''}")
    return expect(starts, Tensor)
