"""Transposing a small matrix, for an operand that lies the other way."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm import ir, tirx

from tilewright.dsl.cpu.codecs import bits_as
from tilewright.dsl.cpu.dims import Axis, Dim
from tilewright.dsl.cpu.intrinsics.vector import word_transpose
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stage, Stages
from tilewright.dsl.expr import Expr, Load, all_of, cast, find, guarded, index, substitute, type_of
from tilewright.targets.instructions import MMAS
from tilewright.targets.sizes import ceil_div

AHEAD = 256


class Square:
    """rows[i, :] = value;  transposed[j, :] = transpose(rows). Elements move as 32-bit floats."""

    def __init__(
        self, stages: Stages, name: str, axes: list[Axis], value: Expr, inside: Expr | None = None
    ) -> None:
        *outer, i, j = axes
        self._type = type_of(value)
        bits = bits_as("float32", value if value.ty.dtype.bits == 32 else cast(value, "int32"))
        self.rows = stages.stage(f"{name}_rows", axes, guarded(inside, bits))
        self.transposed = stages.stage(f"{name}_transposed", [*outer, j, i], self.rows())

    def decoded(self, bits: Expr) -> Expr:
        """What is read from `transposed`, in the value's own type."""
        return bits if self._type == "float32" else cast(bits_as("int32", bits), self._type)

    def place(
        self,
        plan: Plan,
        consumer: Stage,
        axis: Axis,
        loads: Sequence[Load],
        ahead: int,
        stored: bool,
    ) -> None:
        """The result stays in registers unless `stored`. `loads` are prefetched bytes `ahead`."""
        *_, square, i, j = self.rows.axes
        plan.compute_at(self.transposed, consumer, axis)
        plan.compute_at(self.rows, self.transposed, square)
        plan.keep_in_registers(self.rows)
        # So many short streams are more than the hardware's prefetchers follow.
        for load in loads:
            later = load.indices[0] + ahead * 8 // load.ty.dtype.bits
            plan.prefetch(self.rows, i, [tirx.BufferLoad(load.source, [later])], level=2)
        plan.unroll(self.rows, i)
        plan.vectorize(self.rows, j, j.extent)
        transpose = word_transpose(MMAS["fma"], j.extent)
        if stored:
            operands = replace(transpose.operands[0], scope="global"), transpose.operands[1]
            transpose = replace(transpose, name=f"{transpose.name}_stored", operands=operands)
        else:
            plan.keep_in_registers(self.transposed)
        plan.tensorize(self.transposed, transpose)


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
        self._first = substitute(element, {j.var: index(0)})
        self._square = Square(loops, name, [*outer, *self._squares, i, j], element)

    def __call__(self, *at: Expr) -> Expr:
        moved: dict[Axis, Expr] = {}
        for x, square, side in zip(at, self._squares, self._sides, strict=True):
            moved |= {square: x // side.extent, side: x % side.extent}
        # Placing a stage shrinks it to what is read, so the far corner is named to keep it square.
        held = self._square.transposed
        corner = held({axis: index(axis.extent - 1) for axis in moved})
        return self._square.decoded(tirx.Select(tirx.const(True), held(moved), corner))

    def place(self, plan: Plan, consumer: Stage, axis: Axis) -> None:
        memory = plan.stages.memory
        loads = find(memory.resolve(self._first), ir.TensorLoad)
        loads = [load for load in loads if load.source in memory.places]
        self._square.place(plan, consumer, axis, loads, AHEAD, stored=True)
