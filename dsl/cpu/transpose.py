"""Transposing a small matrix, for an operand that lies the other way."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm import ir, tirx

from tilewright.dsl.cpu.codecs import bits_as
from tilewright.dsl.cpu.dims import Axis, Dim
from tilewright.dsl.cpu.intrinsics.vector import word_transpose
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stage, Stages
from tilewright.dsl.expr import Expr, all_of, cast, find, guarded, index, substitute, type_of
from tilewright.targets.instructions import MMAS
from tilewright.targets.sizes import ceil_div

AHEAD = 256


class Transpose:
    """`value(i, j)`, made in vectors along j and held for reading in vectors along i.

    for each square:  rows[i, :] = value;  transposed[j, :] = transpose(rows)
    """

    def __init__(
        self,
        loops: Stages,
        name: str,
        outer: Sequence[Axis],
        shape: tuple[int, int],
        value: Callable[[Expr, Expr], Expr],
        lanes: int,
    ) -> None:
        self._squares = [Dim("square", ceil_div(size, lanes)).whole() for size in shape]
        self._sides = i, j = [Dim(side, lanes).whole() for side in "ij"]
        at = [q.var * lanes + side.var for q, side in zip(self._squares, self._sides, strict=True)]
        inside = all_of(x < size for x, size in zip(at, shape, strict=True) if size % lanes)
        element = guarded(inside, value(*at))
        self._type, self._first = type_of(element), substitute(element, {j.var: index(0)})
        word = element if self._type == "float32" else bits_as("float32", cast(element, "int32"))
        self._rows = loops.stage(f"{name}_rows", [*outer, *self._squares, i, j], word)
        self._transposed = loops.stage(
            f"{name}_transposed", [*outer, *self._squares, j, i], self._rows()
        )

    def __call__(self, *at: Expr) -> Expr:
        moved: dict[Axis, Expr] = {}
        for x, square, side in zip(at, self._squares, self._sides, strict=True):
            moved |= {square: x // side.extent, side: x % side.extent}
        # Placing a stage shrinks it to what is read, so the far corner is named to keep it square.
        corner = self._transposed({axis: index(axis.extent - 1) for axis in moved})
        word = tirx.Select(tirx.const(True), self._transposed(moved), corner)
        return word if self._type == "float32" else cast(bits_as("int32", word), self._type)

    def place(self, plan: Plan, consumer: Stage, axis: Axis) -> None:
        i, j = self._sides
        plan.compute_at(self._transposed, consumer, axis)
        plan.compute_at(self._rows, self._transposed, self._squares[-1])
        plan.keep_in_registers(self._rows)
        # So many short streams are more than the hardware's prefetchers follow.
        for load in find(plan.nest.memory.resolve(self._first), ir.TensorLoad):
            if load.source in plan.nest.memory.places:
                ahead = load.indices[0] + AHEAD * 8 // load.ty.dtype.bits
                plan.prefetch(self._rows, i, [tirx.BufferLoad(load.source, [ahead])], level=2)
        plan.unroll(self._rows, i)
        plan.vectorize(self._rows, j, j.extent)
        transpose = word_transpose(MMAS["fma"], j.extent)
        transposed, rows = transpose.operands
        operands = replace(transposed, scope="global"), rows
        stored = replace(transpose, name=f"{transpose.name}_stored", operands=operands)
        plan.tensorize(self._transposed, stored)
