"""Softmax and its logarithm. As in oneDNN, the scale of src multiplies the result."""

from collections.abc import Mapping

import numpy as np
from tvm import tirx

from tilewright.dsl.expr import Expr, broadcast, cast, compute, read, shape_of, type_of
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.post_ops import finished
from tilewright.dsl.expr.quantization import real
from tilewright.dsl.expr.reductions import along
from tilewright.kernels import expected
from tilewright.kernels.bounds import EPSILON, Array, Bounds
from tilewright.kernels.expected_activations import TINY
from tilewright.kernels.expected_sums import sum_error
from tilewright.problems.drivers.softmax import Softmax
from tilewright.problems.dtypes import DType


def declare(problem: Softmax) -> Declaration:
    inputs, shape, axis = placeholders(problem), problem.src.shape, [problem.axis]
    masks = problem.alg == "softmax_inf_as_zero"

    def src(*at: Expr) -> Expr:
        return real(read(inputs["src"], *at))

    peak = along(shape, axis, src, "peak", tirx.Max)

    def shifted(*at: Expr) -> Expr:
        top = broadcast(peak, shape, at)
        return src(*at) - (tirx.Max(tirx.min_value(type_of(top)), top) if masks else top)

    powers = compute(shape, lambda *at: tirx.exp(shifted(*at)), "powers")
    total = along(shape, axis, powers, "total")

    def normalize(*at: Expr) -> Expr:
        if problem.alg == "logsoftmax":
            return tirx.log(total(*at))
        # The peak adds 1 to the total, unless the whole row is masked.
        return 1.0 / (tirx.Max(tirx.const(1, total.dtype), total(*at)) if masks else total(*at))

    norm = compute(shape_of(total), normalize, "norm")

    def value(*at: Expr) -> Expr:
        by = broadcast(norm, shape, at)
        y = shifted(*at) - by if problem.alg == "logsoftmax" else powers(*at) * by
        if "src_scales" in inputs:
            y *= cast(broadcast(inputs["src_scales"], shape, at), type_of(y))
        return y

    return Declaration(problem, {"dst": finished(problem, inputs, value)})


def reference(problem: Softmax, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    src, axis = inputs["src"], problem.axis
    src = expected.wide(src.astype(np.float32) if problem.src.type.is_integer else src)
    peak = src.max(axis, keepdims=True, initial=-np.inf)
    x = src - peak
    total = np.exp(x).sum(axis, keepdims=True)
    # Rounding x is an error of |x| epsilons in e^x; weighted by e^x, that averages below log(n).
    terms = max(1, src.shape[axis])
    relative = sum_error(terms) + (6 + np.log(terms) + np.minimum(-x, 200)) * EPSILON
    if problem.src.type is DType.F64:
        relative *= 2.0**-27
    if problem.alg == "logsoftmax":
        y = x - np.log(total)
        result = Bounds.around(y, relative + 3 * EPSILON * np.abs(y))
    else:
        y = np.exp(x) / total
        result = Bounds.around(y, np.where(np.isneginf(x), 0, relative * y + TINY))
    if problem.alg == "softmax_inf_as_zero":
        parts = (result.value, result.low, result.high)
        result = Bounds(*(np.where(np.isneginf(peak), 0, part) for part in parts))
    if "src_scales" in inputs:
        result = expected.binary("mul", result, expected.spread(inputs["src_scales"], src.shape))
    return {"dst": expected.finished(problem, inputs, result)}
