"""A reduction over some dimensions. Products, and sums of s32, are taken in float64."""

from collections.abc import Callable, Mapping
from math import prod

import numpy as np
from tvm import tirx

from tilewright.dsl.expr import Expr, cast, read, type_of
from tilewright.dsl.expr.activations import activation
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.extremes import maximum, minimum
from tilewright.dsl.expr.post_ops import finished
from tilewright.dsl.expr.quantization import real
from tilewright.dsl.expr.reductions import along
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
    src, axes, alg = inputs["src"], problem.axes, problem.alg
    count = prod(src.shape[d] for d in axes)

    def over(term: Callable[[Array], Array], combine: np.ufunc = np.add, start: float = 0) -> Array:
        """Reduce a slice at a time, as a whole tensor in float64 may not fit."""
        longest, total = max(axes, key=lambda d: src.shape[d], default=0), np.array(start, float)
        for x in np.array_split(src, 1 + (src.size >> 20) * bool(axes), longest):
            part = combine.reduce(term(expected.wide(x)), axes, keepdims=True, initial=start)
            total = combine(total, part)
        return total

    if alg in ("min", "max"):
        extreme, start = (np.minimum, np.inf) if alg == "min" else (np.maximum, -np.inf)
        y = Bounds.around(over(np.asarray, extreme, start))
    elif alg == "mul":
        # In some order, a partial product may leave even the range of float64.
        large = over(lambda x: np.log2(np.maximum(abs(x), 1)))
        small = over(lambda x: -np.log2(np.where(x == 0, 1, np.minimum(abs(x), 1))))
        y = Bounds.around(over(np.asarray, np.multiply, 1)).widened(1, TINY)
        y = anything_where(np.maximum(large, small) > 1000, in_single(y))
    elif alg in ("sum", "mean"):
        error = 0 if problem.src.type.is_integer else sum_error(count) * over(np.abs)
        y = Bounds.around(over(np.asarray), error)
        y = y.map(lambda v: v / max(1, count), ulps=2) if alg == "mean" else y
    else:

        def power(x: Array) -> Bounds:
            return activated(Bounds.around(np.abs(x)), "pow", 1, problem.p)

        y = Bounds(
            over(lambda x: power(x).value),
            over(lambda x: power(x).low),
            over(lambda x: power(x).high),
        )
        y = y.widened(sum_error(count) / EPSILON)
        eps = np.float32(problem.eps)
        y = y.map(lambda v: np.maximum(v, eps) if alg.endswith("max") else np.maximum(v + eps, 0))
        y = y if "power_p" in alg else activated(y, "pow", 1, 1 / problem.p)
    return {
        "dst": expected.finished(
            problem, inputs, in_single(y) if problem.attributes.post_ops else y
        )
    }
