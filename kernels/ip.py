"""Inner product: every dimension of a sample, against every output channel's weights."""

from collections.abc import Sequence

from tilewright.dsl.expr import Expr, read
from tilewright.dsl.expr.declaration import Declaration, placeholders, summed
from tilewright.dsl.expr.post_ops import biased, finished
from tilewright.dsl.expr.quantization import dequantized
from tilewright.problems.problem import Problem


def declare(problem: Problem) -> Declaration:
    inputs = placeholders(problem)
    src, wei = dequantized(inputs, "src"), dequantized(inputs, "wei")
    sample = problem.inputs["src"]
    dims = [dim for dim in sample.order if dim != 0]  # summed in the order of src's memory

    def product(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
        feature = [k[dims.index(dim)] for dim in sorted(dims)]
        return read(src, at[0], *feature) * read(wei, at[1], *feature)

    total = summed(problem.outputs["dst"].shape, [sample.shape[dim] for dim in dims], product)

    def value(n: Expr, channel: Expr) -> Expr:
        return biased(inputs, read(total, n, channel), lambda bias: read(bias, channel))

    return Declaration(problem, {"dst": finished(problem, inputs, value)})
