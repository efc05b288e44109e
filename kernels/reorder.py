"""A copy into another layout or type, and the sums that compensate int8 weights."""

from tvm import tirx

from tilewright.dsl.expr import Expr, Tensor, broadcast, cast, compute, read, type_of
from tilewright.dsl.expr.activations import activation
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.quantization import dequantized, quantized, real
from tilewright.dsl.expr.reductions import along
from tilewright.problems.attributes import SumOp
from tilewright.problems.drivers.reorder import Reorder

_FACTORS = {"s8s8_comp": -128, "zp_comp": -1}


def _summed_dims(problem: Reorder, mask: int) -> tuple[int, ...]:
    return tuple(d for d in range(len(problem.dst.shape)) if not mask >> d & 1)


def declare(problem: Reorder) -> Declaration:
    inputs, shape = placeholders(problem), problem.dst.shape
    integers = inputs["src"]
    if problem.src.type.bits >= 32 and "src_zero_points" in inputs:  # the difference may overflow
        inputs["src"] = compute(shape, lambda *at: real(integers(*at)), "src_reals")
    src = dequantized(inputs, "src")

    def value(*at: Expr) -> Expr:
        x = read(src, *at)
        for op in problem.attributes.post_ops:
            assert isinstance(op, SumOp)
            x = real(x)
            old = cast(read(inputs["dst"], *at), type_of(x))
            if "dst_zero_points" in inputs:
                old -= cast(broadcast(inputs["dst_zero_points"], shape, at), type_of(x))
            x += old * op.scale
        return quantized(inputs, "dst", x, shape, at)

    result = compute(shape, value, "result")

    def stored(*at: Expr) -> Expr:
        return cast(tirx.nearbyint(activation("clip", real(result(*at)), -128, 127)), "int32")

    def compensation(name: str, mask: int) -> Tensor:
        total = along(shape, _summed_dims(problem, mask), stored, f"{name}_total")
        return compute(problem.outputs[name].shape, lambda *at: total(*at) * _FACTORS[name], name)

    others = {name: compensation(name, mask) for name, mask in problem.compensations}
    return Declaration(problem, {"dst": result, **others})
