"""Softmax and its logarithm. As in oneDNN, the scale of src multiplies the result."""

from tvm import tirx

from tilewright.dsl.expr import Expr, broadcast, cast, compute, read, shape_of, type_of
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.post_ops import finished
from tilewright.dsl.expr.quantization import real
from tilewright.dsl.expr.reductions import along
from tilewright.problems.drivers.softmax import Softmax


def declare(problem: Softmax) -> Declaration:
    inputs, shape, axis = placeholders(problem), problem.src.shape, [problem.axis]
    masks = problem.alg == "softmax_inf_as_zero"

    def src(*at: Expr) -> Expr:
        return real(read(inputs["src"], *at))

    row_max = along(shape, axis, src, "peak", tirx.Max)

    def shifted(*at: Expr) -> Expr:
        top = broadcast(row_max, shape, at)
        return src(*at) - (tirx.Max(tirx.min_value(type_of(top)), top) if masks else top)

    exponentials = compute(shape, lambda *at: tirx.exp(shifted(*at)), "powers")
    total = along(shape, axis, exponentials, "total")

    def normalize(*at: Expr) -> Expr:
        if problem.alg == "logsoftmax":
            return tirx.log(total(*at))
        # The row's maximum adds 1 to the total, unless the whole row is masked.
        return 1.0 / (tirx.Max(tirx.const(1, total.dtype), total(*at)) if masks else total(*at))

    norm = compute(shape_of(total), normalize, "norm")

    def value(*at: Expr) -> Expr:
        by = broadcast(norm, shape, at)
        y = shifted(*at) - by if problem.alg == "logsoftmax" else exponentials(*at) * by
        if "src_scales" in inputs:
            y *= cast(broadcast(inputs["src_scales"], shape, at), type_of(y))
        return y

    return Declaration(problem, {"dst": finished(problem, inputs, value)})
