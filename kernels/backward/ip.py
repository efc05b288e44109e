"""The gradients of inner product."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from tilewright.dsl.expr import Expr, compute, read
from tilewright.dsl.expr.declaration import Declaration, placeholders, summed
from tilewright.kernels.backward import expected
from tilewright.kernels.backward.layer import mirrored, with_bias
from tilewright.kernels.bounds import Array, Bounds
from tilewright.kernels.expected import wide
from tilewright.problems.drivers.ip import InnerProduct
from tilewright.problems.gradient import DATA, Gradient


def declare(problem: Gradient[InnerProduct]) -> Declaration:
    if problem.direction == DATA:
        return mirrored(problem)
    inputs, shape = placeholders(problem), problem.forward.wei.shape

    def product(at: Sequence[Expr], n: Sequence[Expr]) -> Expr:
        channel, *feature = at
        return read(inputs["diff_dst"], *n, channel) * read(inputs["src"], *n, *feature)

    total = summed(shape, problem.forward.src.shape[:1], product)
    return with_bias(problem, inputs, compute(shape, total, "result"))


def reference(problem: Gradient[InnerProduct], inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    batch, channels = problem.forward.dst.shape
    if problem.direction == DATA:
        over_channels = partial(np.tensordot, axes=(1, 0))
        return {"diff_src": expected.contracted(problem, inputs, over_channels, channels)}
    return {
        "diff_wei": expected.contracted(problem, inputs, partial(np.tensordot, axes=(0, 0)), batch),
        "diff_bia": expected.by_channel(wide(inputs["diff_dst"]), 1),
    }
