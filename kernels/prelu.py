"""PReLU."""

from tvm import tirx

from tilewright.dsl.expr import Expr, broadcast, cast, compute, let, read, type_of
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.quantization import real
from tilewright.problems.drivers.prelu import PRelu


def declare(problem: PRelu) -> Declaration:
    inputs, shape = placeholders(problem), problem.dst.shape

    def value(*at: Expr) -> Expr:
        x = real(read(inputs["src"], *at))
        slope = cast(broadcast(inputs["wei"], shape, at), type_of(x))
        return let(x, lambda x: tirx.Select(x > 0, x, x * slope))

    return Declaration(problem, {"dst": compute(shape, value, "result")})
