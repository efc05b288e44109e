"""Batch-reduce GEMM: the products of pairs of blocks, added into one matrix."""

from collections.abc import Sequence

from tilewright.dsl.expr import Expr, read
from tilewright.dsl.expr.declaration import Declaration, placeholders, summed
from tilewright.dsl.expr.post_ops import biased, finished
from tilewright.dsl.expr.quantization import dequantized
from tilewright.problems.problem import Problem


def declare(problem: Problem) -> Declaration:
    inputs = placeholders(problem)
    src, wei = dequantized(inputs, "src"), dequantized(inputs, "wei")
    blocks, _, terms = problem.inputs["src"].shape

    def product(at: Sequence[Expr], over: Sequence[Expr]) -> Expr:
        (m, n), (block, k) = at, over
        return read(src, block, m, k) * read(wei, block, k, n)

    total = summed(problem.outputs["dst"].shape, [blocks, terms], product)

    def value(m: Expr, n: Expr) -> Expr:
        return biased(inputs, read(total, m, n), lambda bias: read(bias, 0, n))

    return Declaration(problem, {"dst": finished(problem, inputs, value)})
