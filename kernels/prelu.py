"""PReLU."""

from collections.abc import Mapping

from tvm import tirx

from tilewright.dsl.expr import Expr, broadcast, cast, compute, let, read, type_of
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.quantization import real
from tilewright.kernels import expected
from tilewright.kernels.bounds import Array, Bounds
from tilewright.kernels.expected_sums import in_single
from tilewright.problems.drivers.prelu import PRelu


def declare(problem: PRelu) -> Declaration:
    inputs, shape = placeholders(problem), problem.dst.shape

    def value(*at: Expr) -> Expr:
        x = real(read(inputs["src"], *at))
        slope = cast(broadcast(inputs["wei"], shape, at), type_of(x))
        return let(x, lambda x: tirx.Select(x > 0, x, x * slope))

    return Declaration(problem, {"dst": compute(shape, value, "result")})


def reference(problem: PRelu, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    src, wei = (in_single(Bounds.around(inputs[name])) for name in ("src", "wei"))
    return {"dst": expected.prelu(src, wei.value)}
