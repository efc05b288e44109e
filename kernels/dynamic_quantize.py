"""Quantization by the range of each row. A row with a NaN has that for its scale."""

from tvm import tirx

from tilewright.dsl.expr import Expr, broadcast, cast, compute, read
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.extremes import maximum
from tilewright.dsl.expr.reductions import along
from tilewright.problems.drivers.dynamic_quantize import DynamicQuantize

_LEAST_SCALE = 2.0**-126
"""Its inverse is finite."""


def declare(problem: DynamicQuantize) -> Declaration:
    src, shape, rows = placeholders(problem)["src"], problem.src.shape, problem.scales
    is_symmetric, zero = problem.alg == "symmetric", tirx.const(0, "float32")

    def value(*at: Expr) -> Expr:
        return cast(read(src, *at), "float32")

    def size(*at: Expr) -> Expr:
        return tirx.abs(value(*at)) if is_symmetric else value(*at)

    high = along(shape, problem.axes, size, "high", maximum)
    low = along(shape, problem.axes, value, "low", tirx.Min)

    def scale(*at: Expr) -> Expr:
        span = maximum(zero, high(*at)) - (zero if is_symmetric else tirx.Min(zero, low(*at)))
        return maximum(zero + _LEAST_SCALE, span / float(problem.dst.type.limits[1]))

    scales = compute(rows, scale, "scales")
    inverse = compute(rows, lambda *at: 1.0 / scales(*at), "inverse")
    zeros = compute(
        rows, lambda *at: tirx.nearbyint(-tirx.Min(zero, low(*at)) / scales(*at)), "zeros"
    )

    def result(*at: Expr) -> Expr:
        if problem.alg == "onnx":
            x = tirx.nearbyint(value(*at) / broadcast(scales, shape, at))
        else:
            x = value(*at) * broadcast(inverse, shape, at)
        return x if is_symmetric else x + broadcast(zeros, shape, at)

    statistics = {"dst_scales": scales} | ({} if is_symmetric else {"dst_zero_points": zeros})
    saved = {name: compute(rows, each, f"saved_{name}") for name, each in statistics.items()}
    return Declaration(problem, {"dst": compute(shape, result, "result"), **saved})
