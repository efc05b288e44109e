"""The gradient of a shuffle is the shuffle that undoes it."""

from collections.abc import Mapping

import numpy as np

from tilewright.kernels.backward.layer import mirrored as declare
from tilewright.kernels.bounds import Array, Bounds
from tilewright.kernels.expected import wide
from tilewright.problems.drivers.shuffle import Shuffle
from tilewright.problems.gradient import Gradient

__all__ = ["declare", "reference"]


def reference(problem: Gradient[Shuffle], inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    axis, group = problem.forward.axis, problem.forward.group
    size = problem.forward.src.shape[axis]
    sources = np.arange(size).reshape(size // group, group).T.ravel()
    return {"diff_src": Bounds.around(wide(inputs["diff_dst"]).take(sources.argsort(), axis))}
