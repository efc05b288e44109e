"""The gradient of an activation function."""

from tilewright.dsl.expr import Expr, compute
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.derivatives import derivative, derivative_from_result
from tilewright.problems.drivers.eltwise import Eltwise
from tilewright.problems.gradient import Gradient


def declare(problem: Gradient[Eltwise]) -> Declaration:
    dy, x = placeholders(problem).values()
    op = problem.forward
    slope = derivative_from_result if op.from_dst else derivative

    def value(*at: Expr) -> Expr:
        return dy(*at) * slope(op.alg, x(*at), op.alpha, op.beta)

    return Declaration(problem, {"diff_src": compute(op.src.shape, value, "result")})
