"""The gradient of softmax and of its logarithm, from dst."""

from collections.abc import Mapping

import numpy as np
from tvm import tirx

from tilewright.dsl.expr import Expr, broadcast, compute
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.reductions import along
from tilewright.kernels.backward import expected
from tilewright.kernels.bounds import EPSILON, Array, Bounds
from tilewright.kernels.expected import wide
from tilewright.kernels.expected_activations import TINY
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


def reference(problem: Gradient[Softmax], inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    dy, y, axes = wide(inputs["diff_dst"]), wide(inputs["dst"]), [problem.forward.axis]
    if problem.forward.alg == "logsoftmax":
        direct, share, total = dy, np.exp(y), expected.total(dy, axes)
    else:
        direct, share, total = dy * y, y, expected.total(dy * y, axes, roundings=1)
    taken = share * total.value
    error = np.abs(share) * expected.doubt(total) + TINY * (1 + np.abs(total.value))
    error += EPSILON * (3 * np.abs(direct) + 10 * np.abs(taken))
    return {"diff_src": Bounds.around(direct - taken, error)}
