"""Batch normalization: statistics over everything but the channel."""

from collections.abc import Mapping

from tilewright.dsl.expr.declaration import Declaration
from tilewright.kernels import normalization
from tilewright.kernels.bounds import Array, Bounds
from tilewright.kernels.parameters import examples as examples
from tilewright.problems.drivers.normalization import BatchNormalization


def declare(problem: BatchNormalization) -> Declaration:
    _, channels, *image = problem.src.shape
    return normalization.declare(problem, (1, channels, *(1 for _ in image)), dims=(1,), channel=1)


def reference(problem: BatchNormalization, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    shape = problem.src.shape
    return normalization.reference(problem, inputs, shape, (0, *range(2, len(shape))), channel=1)
