"""A reduction over some dimensions. Products, and sums of s32, are taken in float64."""

from math import prod

from tvm import tirx

from tilewright.dsl.expr import Expr, cast, read, type_of
from tilewright.dsl.expr.activations import activation
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.extremes import maximum, minimum
from tilewright.dsl.expr.post_ops import finished
from tilewright.dsl.expr.quantization import real
from tilewright.dsl.expr.reductions import Reducer, along
from tilewright.problems.drivers.reduction import Reduction
from tilewright.problems.dtypes import DType
from tilewright.problems.sizes import greatest, larger

_REDUCERS: dict[str, Reducer] = {"min": minimum, "max": maximum, "mul": tirx.Mul}


def declare(problem: Reduction) -> Declaration:
    inputs, alg, type = placeholders(problem), problem.alg, problem.src.type
    count = prod(problem.src.shape[d] for d in problem.axes)
    overflows = alg == "mul" or (
        alg in ("sum", "mean") and type.is_integer and greatest(count) << type.bits > 1 << 31
    )

    def term(*at: Expr) -> Expr:
        x = read(inputs["src"], *at)
        if alg.startswith("norm"):
            return activation("pow", tirx.abs(x), 1, problem.p)
        return cast(x, "float64") if overflows else x

    total = along(problem.src.shape, problem.axes, term, "total", _REDUCERS.get(alg, tirx.Add))

    def value(*at: Expr) -> Expr:
        y = total(*at)
        if alg == "mean":
            y = real(y) / larger(1, count)
        if alg.startswith("norm"):
            eps = tirx.const(problem.eps, type_of(y))
            y = tirx.Max(eps, y) if alg.endswith("max") else y + eps
            y = y if "power_p" in alg else activation("pow", y, 1, 1 / problem.p)
        return cast(y, "float32") if problem.attributes.post_ops and type is not DType.F64 else y

    return Declaration(problem, {"dst": finished(problem, inputs, value)})
