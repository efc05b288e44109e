"""What the gradients of inner product and convolution share."""

from collections.abc import Mapping

from tilewright import kernels
from tilewright.dsl.expr import Expr, Tensor, compute, read, shape_of
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.expr.reductions import along
from tilewright.problems.gradient import Gradient
from tilewright.problems.mirrors import data_mirror
from tilewright.problems.primitive import Primitive


def mirrored(problem: Gradient[Primitive]) -> Declaration:
    """The forward problem that computes diff_src. It calls diff_dst its src."""
    mirror = data_mirror(problem.forward)
    assert mirror is not None
    return kernels.declare(mirror)


def by_channel(terms: Tensor, channel: int, name: str) -> Tensor:
    """The sum over every other dimension."""
    shape = shape_of(terms)
    sums = along(shape, [d for d in range(len(shape)) if d != channel], terms, f"{name}_sums")

    def value(c: Expr) -> Expr:
        return read(sums, *(c if d == channel else 0 for d in range(len(shape))))

    return compute([shape[channel]], value, f"{name}_gradient")


def with_bias(
    problem: Gradient[Primitive], inputs: Mapping[str, Tensor], weights: Tensor
) -> Declaration:
    outputs = {"diff_wei": weights}
    if "diff_bia" in problem.outputs:
        outputs["diff_bia"] = by_channel(inputs["diff_dst"], 1, "bias")
    return Declaration(problem, outputs)
