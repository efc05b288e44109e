"""Grouped matmul: row i is multiplied by the weights of the group that `offsets` puts it in."""

from collections.abc import Sequence

from tvm import tirx

from tilewright.dsl.expr import Expr, cast, read
from tilewright.dsl.expr.declaration import Declaration, placeholders, summed
from tilewright.dsl.expr.post_ops import biased, finished
from tilewright.dsl.expr.quantization import dequantized
from tilewright.problems.drivers.grouped import Grouped


def declare(problem: Grouped) -> Declaration:
    inputs, (rows, terms) = placeholders(problem), problem.src.shape
    src, wei = dequantized(inputs, "src"), dequantized(inputs, "wei")

    def has_ended(at: Sequence[Expr], g: Sequence[Expr]) -> Expr:
        return tirx.Select(read(inputs["offsets"], *g) <= cast(at[0], "int32"), 1, 0)

    group = summed([rows], [len(problem.sizes) - 1], has_ended, "group")

    def product(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
        return read(src, at[0], *k) * read(wei, group(at[0]), *k, at[1])

    total = summed(problem.dst.shape, [terms], product)

    def value(i: Expr, j: Expr) -> Expr:
        return biased(inputs, total(i, j), lambda bias: read(bias, group(i), j))

    return Declaration(problem, {"dst": finished(problem, inputs, value)})
