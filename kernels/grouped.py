"""Grouped matmul: row i is multiplied by the weights of the group that `offsets` puts it in."""

from collections.abc import Sequence

from tvm import tirx

from tilewright.dsl.expr import Expr, Tensor, cast, read
from tilewright.dsl.expr.declaration import Declaration, placeholders, summed
from tilewright.dsl.expr.post_ops import biased, finished, with_gate
from tilewright.dsl.expr.quantization import dequantized
from tilewright.problems.drivers.grouped import Grouped


def declare(problem: Grouped) -> Declaration:
    inputs, (rows, terms) = placeholders(problem), problem.src.shape
    src, wei = dequantized(inputs, "src"), dequantized(inputs, "wei")

    def has_ended(at: Sequence[Expr], g: Sequence[Expr]) -> Expr:
        return tirx.Select(read(inputs["offsets"], *g) <= cast(at[0], "int32"), 1, 0)

    group = summed([rows], [len(problem.sizes) - 1], has_ended, "group")

    def product(weights: Tensor) -> Tensor:
        def term(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
            return read(src, at[0], *k) * read(weights, group(at[0]), *k, at[1])

        return summed(problem.dst.shape, [terms], term, "sum" if weights is wei else "gate_sum")

    total = product(wei)

    def value(i: Expr, j: Expr) -> Expr:
        return biased(inputs, total(i, j), lambda bias: read(bias, group(i), j))

    return Declaration(
        problem, {"dst": finished(problem, with_gate(problem, inputs, product), value)}
    )
