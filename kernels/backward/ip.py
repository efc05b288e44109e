"""The gradients of inner product."""

from collections.abc import Sequence

from tilewright.dsl.expr import Expr, compute, read
from tilewright.dsl.expr.declaration import Declaration, placeholders, summed
from tilewright.kernels.backward.layer import mirrored, with_bias
from tilewright.problems.drivers.ip import InnerProduct
from tilewright.problems.gradient import Gradient
from tilewright.problems.primitive import DATA


def declare(problem: Gradient[InnerProduct]) -> Declaration:
    if problem.direction == DATA:
        return mirrored(problem)
    inputs, shape = placeholders(problem), problem.forward.wei.shape

    def product(at: Sequence[Expr], n: Sequence[Expr]) -> Expr:
        channel, *feature = at
        return read(inputs["diff_dst"], *n, channel) * read(inputs["src"], *n, *feature)

    total = summed(shape, problem.forward.src.shape[:1], product)
    return with_bias(problem, inputs, compute(shape, total, "result"))
