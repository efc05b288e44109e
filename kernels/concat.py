"""Tensors joined along one axis."""

from itertools import accumulate

from tvm import tirx

from tilewright.dsl.expr import Expr, cast, compute, guarded, index, read, shape_of
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.quantization import dequantized
from tilewright.problems.drivers.concat import Concat


def declare(problem: Concat) -> Declaration:
    inputs, axis = placeholders(problem), problem.axis
    parts = [dequantized(inputs, f"src{i}") for i in range(len(problem.sources))]
    parts = [part for part in parts if shape_of(part)[axis]] or parts[:1]
    starts = [0, *accumulate(shape_of(part)[axis] for part in parts)]
    types = {str(part.dtype) for part in parts}
    type = min(types & {"float64"} or types)  # a float, if any part is one

    def among(first: int, end: int, at: tuple[Expr, ...]) -> Expr:
        if end - first == 1:
            place = (*at[:axis], at[axis] - starts[first], *at[axis + 1 :])
            return cast(read(parts[first], *place), type)
        middle = (first + end) // 2
        before = tirx.LT(at[axis], index(starts[middle]))
        return guarded(before, among(first, middle, at), among(middle, end, at))

    result = compute(problem.dst.shape, lambda *at: among(0, len(parts), at), "result")
    return Declaration(problem, {"dst": result})
