"""An operation on two tensors. Without scales or post-ops, one on s32 is exact and saturates."""

from tvm import tirx

from tilewright.dsl.expr import Expr, broadcast, cast, read
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.post_ops import binary, finished
from tilewright.dsl.expr.quantization import dequantized
from tilewright.problems.drivers.binary import Binary


def declare(problem: Binary) -> Declaration:
    inputs, shape = placeholders(problem), problem.dst.shape
    sources = [dequantized(inputs, name) for name in ("src0", "src1")]
    type = "float64" if problem.needs_doubles else "float32"

    def value(*at: Expr) -> Expr:
        x, y = (cast(broadcast(source, shape, at), type) for source in sources)
        if problem.alg == "select":
            return tirx.Select(tirx.NE(read(inputs["src2"], *at), tirx.const(0, "int32")), x, y)
        return binary(problem.alg, x, y)

    return Declaration(problem, {"dst": finished(problem, inputs, value)})
