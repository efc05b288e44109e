"""The primitives. Each has a tensor expression, and a NumPy reference that shares no code with it.

The module named after a driver defines `declare(problem)` and `reference(problem, inputs)`.
"""

from collections.abc import Mapping
from functools import lru_cache
from importlib import import_module

import numpy as np

from tilewright.dsl.expr.declaration import Declaration
from tilewright.kernels.bounds import Array, Bounds
from tilewright.problems.problem import Problem


def declare(problem: Problem) -> Declaration:
    declaration: Declaration = import_module(f"{__name__}.{problem.driver}").declare(problem)
    return declaration


@lru_cache(maxsize=1)
def examples(problem: Problem, seed: int) -> Mapping[str, Array]:
    """Random values for those inputs that must have some structure, such as indices."""
    make = getattr(import_module(f"{__name__}.{problem.driver}"), "examples", None)
    return make(problem, np.random.default_rng(seed)) if make else {}


def reference(problem: Problem, inputs: Mapping[str, Array]) -> Mapping[str, Bounds]:
    """What each output must be before it is rounded to its type.

    Every one of `problem.inputs` is given, in its logical shape and own dtype.
    """
    module = import_module(f"{__name__}.{problem.driver}")
    with np.errstate(all="ignore"):
        outputs: Mapping[str, Bounds] = module.reference(problem, inputs)
    return outputs
