"""Group normalization: statistics over each sample's groups of channels."""

from collections.abc import Mapping
from math import prod

from tilewright.dsl.expr.declaration import Declaration
from tilewright.kernels import normalization
from tilewright.kernels.bounds import Array, Bounds
from tilewright.kernels.parameters import examples as examples
from tilewright.problems.drivers.normalization import GroupNormalization


def declare(problem: GroupNormalization) -> Declaration:
    batch, _, *image = problem.src.shape
    groups = (batch, problem.groups, *(1 for _ in image))
    return normalization.declare(problem, groups, dims=(0, 1), channel=1)


def reference(problem: GroupNormalization, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    batch, *sample = problem.src.shape
    view = (batch, problem.groups, prod(sample) // problem.groups)
    return normalization.reference(problem, inputs, view, axes=(2,), channel=1)
