"""An activation function on its own."""

from collections.abc import Mapping

import numpy as np

from tilewright.dsl.expr import Expr, read
from tilewright.dsl.expr.activations import activation
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.post_ops import finished
from tilewright.dsl.expr.quantization import real
from tilewright.kernels import expected
from tilewright.kernels.bounds import Array, Bounds
from tilewright.kernels.expected_activations import activated
from tilewright.problems.drivers.eltwise import Eltwise


def declare(problem: Eltwise) -> Declaration:
    inputs = placeholders(problem)

    def value(*at: Expr) -> Expr:
        return activation(problem.alg, real(read(inputs["src"], *at)), problem.alpha, problem.beta)

    return Declaration(problem, {"dst": finished(problem, inputs, value)})


def reference(problem: Eltwise, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    src = Bounds.around(inputs["src"].astype(np.float32).astype(np.float64))
    value = activated(src, problem.alg, problem.alpha, problem.beta)
    return {"dst": expected.finished(problem, inputs, value)}
