"""Numbers such as eps, which a problem either fixes or takes as an input."""

from collections.abc import Mapping

import numpy as np

from tilewright.dsl.expr import Expr, Tensor, read
from tilewright.kernels.bounds import Array
from tilewright.problems.gradient import Gradient
from tilewright.problems.primitive import Primitive


def number(problem: Primitive, inputs: Mapping[str, Tensor], name: str) -> Expr | float:
    """For a declaration."""
    return read(inputs[name], 0) if name in inputs else getattr(problem, name)


def given(problem: Primitive, inputs: Mapping[str, Array], name: str) -> float:
    """For a reference."""
    return float(inputs[name].item() if name in inputs else getattr(problem, name))


def examples(problem: Primitive | Gradient[Primitive], _: np.random.Generator) -> dict[str, Array]:
    """Typical values, which the peers of a benchmark are given too."""
    forward = problem.forward if isinstance(problem, Gradient) else problem
    specs = forward.runtime_parameters
    return {name: np.full(spec.shape, forward.typical(name)) for name, spec in specs.items()}
