"""An operation on two tensors. Without scales or post-ops, one on s32 is exact and saturates."""

from collections.abc import Mapping

import numpy as np
from tvm import tirx

from tilewright.dsl.expr import Expr, broadcast, cast, read
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.post_ops import binary, finished
from tilewright.dsl.expr.quantization import dequantized
from tilewright.kernels import expected
from tilewright.kernels.bounds import EPSILON, Array, Bounds
from tilewright.kernels.expected_activations import TINY
from tilewright.problems.drivers.binary import Binary
from tilewright.problems.dtypes import DType


def _needs_doubles(problem: Binary) -> bool:
    types = {spec.type for spec in problem.sources}
    plain = not problem.attributes.post_ops and not problem.attributes.scales
    return plain and bool(types & {DType.S32, DType.F64})


def declare(problem: Binary) -> Declaration:
    inputs, shape = placeholders(problem), problem.dst.shape
    sources = [dequantized(inputs, name) for name in ("src0", "src1")]
    type = "float64" if _needs_doubles(problem) else "float32"

    def value(*at: Expr) -> Expr:
        x, y = (cast(broadcast(source, shape, at), type) for source in sources)
        if problem.alg == "select":
            return tirx.Select(tirx.NE(read(inputs["src2"], *at), tirx.const(0, "int32")), x, y)
        return binary(problem.alg, x, y)

    return Declaration(problem, {"dst": finished(problem, inputs, value)})


def reference(problem: Binary, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    type = np.float64 if _needs_doubles(problem) else np.float32
    x, y = (
        expected.wide(
            inputs[name].astype(type) * inputs.get(f"{name}_scales", np.ones(1)).astype(type)
        )
        for name in ("src0", "src1")
    )
    if problem.alg == "select":
        value = np.where(inputs["src2"] != 0, x, y)
    else:
        value = expected.wide(expected.BINARY[problem.alg](x, y).astype(type))
    error: Array | float = 0.0
    if problem.attributes.scales and problem.alg in ("add", "sub"):  # a product may stay unrounded
        error = 3 * EPSILON * (np.abs(x) + np.abs(y)) + TINY
    elif problem.attributes.post_ops and problem.alg == "mul":
        error = EPSILON * np.abs(value) + TINY
    return {"dst": expected.finished(problem, inputs, Bounds.around(value, error))}
