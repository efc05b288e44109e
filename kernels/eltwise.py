"""An activation function on its own."""

from tilewright.dsl.expr import Expr, read
from tilewright.dsl.expr.activations import activation
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.post_ops import finished
from tilewright.dsl.expr.quantization import real
from tilewright.problems.drivers.eltwise import Eltwise


def declare(problem: Eltwise) -> Declaration:
    inputs = placeholders(problem)

    def value(*at: Expr) -> Expr:
        return activation(problem.alg, real(read(inputs["src"], *at)), problem.alpha, problem.beta)

    return Declaration(problem, {"dst": finished(problem, inputs, value)})
