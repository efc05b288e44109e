"""The gradient of softmax and of its logarithm, from dst."""

from tvm import tirx

from tilewright.dsl.expr import Expr, broadcast, compute
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.reductions import along
from tilewright.problems.drivers.softmax import Softmax
from tilewright.problems.gradient import Gradient


def declare(problem: Gradient[Softmax]) -> Declaration:
    inputs, shape, axis = placeholders(problem), problem.forward.src.shape, problem.forward.axis
    dy, y, is_log = inputs["diff_dst"], inputs["dst"], problem.forward.alg == "logsoftmax"
    total = along(shape, [axis], dy if is_log else lambda *at: dy(*at) * y(*at), "total")

    def value(*at: Expr) -> Expr:
        shared = broadcast(total, shape, at)
        return dy(*at) - tirx.exp(y(*at)) * shared if is_log else y(*at) * (dy(*at) - shared)

    return Declaration(problem, {"diff_src": compute(shape, value, "result")})
