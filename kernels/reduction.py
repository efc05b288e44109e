"""A reduction over some dimensions. Products, and sums of s32, are taken in float64."""

from collections.abc import Mapping
from math import prod

import numpy as np
from tvm import tirx

from tilewright.dsl.activations import activation
from tilewright.dsl.declaration import Declaration, placeholders
from tilewright.dsl.expr import Expr, cast, read, type_of
from tilewright.dsl.extremes import maximum, minimum
from tilewright.dsl.post_ops import finished
from tilewright.dsl.quantization import real
from tilewright.dsl.reductions import along
from tilewright.kernels import expected
from tilewright.kernels.bounds import EPSILON, Array, Bounds
from tilewright.kernels.expected_activations import TINY, activated
from tilewright.kernels.expected_sums import anything_where, in_single, sum_error
from tilewright.problems.drivers.reduction import Reduction
from tilewright.problems.dtypes import DType

_REDUCERS = {"min": minimum, "max": maximum, "mul": tirx.Mul}


def declare(problem: Reduction) -> Declaration:
    inputs, alg, type = placeholders(problem), problem.alg, problem.src.type
    count = prod(problem.src.shape[d] for d in problem.axes)
    overflows = alg == "mul" or (
        alg in ("sum", "mean") and type.is_integer and count << type.bits > 1 << 31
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
            y = real(y) / max(1, count)
        if alg.startswith("norm"):
            eps = tirx.const(problem.eps, type_of(y))
            y = tirx.Max(eps, y) if alg.endswith("max") else y + eps
            y = y if "power_p" in alg else activation("pow", y, 1, 1 / problem.p)
        return cast(y, "float32") if problem.attributes.post_ops and type is not DType.F64 else y

    return Declaration(problem, {"dst": finished(problem, inputs, value)})


def reference(problem: Reduction, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    x, axes, alg = expected.wide(inputs["src"]), problem.axes, problem.alg
    count = prod(x.shape[d] for d in axes)
    if alg in ("min", "max"):
        extreme, start = (np.min, np.inf) if alg == "min" else (np.max, -np.inf)
        y = Bounds.around(extreme(x, axes, keepdims=True, initial=start))
    elif alg == "mul":
        # In some order, a partial product may leave even the range of float64.
        bits = np.abs(np.log2(np.abs(x), where=x != 0, out=np.zeros_like(x)))
        large, small = ((bits * side).sum(axes, keepdims=True) for side in (abs(x) > 1, abs(x) < 1))
        y = Bounds.around(x.prod(axes, keepdims=True)).widened(1, TINY)
        y = anything_where(np.maximum(large, small) > 1000, in_single(y))
    elif alg in ("sum", "mean"):
        error = sum_error(count) * np.abs(x).sum(axes, keepdims=True)
        y = Bounds.around(x.sum(axes, keepdims=True), 0 if problem.src.type.is_integer else error)
        y = y.map(lambda v: v / max(1, count), ulps=2) if alg == "mean" else y
    else:
        powers = activated(Bounds.around(np.abs(x)), "pow", 1, problem.p)
        y = Bounds(*(v.sum(axes, keepdims=True) for v in (powers.value, powers.low, powers.high)))
        y = y.widened(sum_error(count) / EPSILON)
        eps = np.float32(problem.eps)
        y = y.map(lambda v: np.maximum(v, eps) if alg.endswith("max") else np.maximum(v + eps, 0))
        y = y if "power_p" in alg else activated(y, "pow", 1, 1 / problem.p)
    return {
        "dst": expected.finished(
            problem, inputs, in_single(y) if problem.attributes.post_ops else y
        )
    }
