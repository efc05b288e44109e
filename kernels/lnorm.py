"""Layer normalization: statistics along the last dimension."""

from collections.abc import Mapping

from tilewright.dsl.expr.declaration import Declaration
from tilewright.kernels import normalization
from tilewright.kernels.bounds import Array, Bounds
from tilewright.kernels.parameters import examples as examples
from tilewright.problems.drivers.normalization import LayerNormalization


def declare(problem: LayerNormalization) -> Declaration:
    *rows, _ = problem.src.shape
    return normalization.declare(problem, (*rows, 1), range(len(rows)), channel=len(rows))


def reference(problem: LayerNormalization, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    last = len(problem.src.shape) - 1
    return normalization.reference(problem, inputs, problem.src.shape, (last,), channel=last)
