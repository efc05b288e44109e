"""Split-K through device memory, for more parts than a cluster has blocks."""

from dataclasses import replace

from tilewright.dsl.expr import Expr, cast, type_of, unflatten, variable
from tilewright.dsl.gpu.builder import Builder, G
from tilewright.dsl.gpu.statements import Registers, bind, loop, when
from tilewright.dsl.gpu.tiles import TileOrigin
from tilewright.dsl.patterns.contraction import Axes, Contraction
from tilewright.problems.dtypes import DType
from tilewright.problems.tensor import TensorSpec

_THREADS, _LOADS_IN_FLIGHT = 128, 48


class PartialSums:
    """Scratch memory for a contraction's sums over each of so many `parts` of K.

        first launch:   partial[part, row, column] = the sum over that part of K
        reduce():       dst[row, column] = epilogue(the sum over the parts of partial)

    `op` is the contraction with that scratch for its output, to give to an `Epilogue`.
    """

    def __init__(self, loops: Builder[G], op: Contraction, parts: int) -> None:
        self._loops, self._whole, self._parts = loops, op, parts
        batch, name = Axes({variable("part"): parts, **op.batch.extents}), f"{op.output} in parts"
        type = DType.S32 if type_of(op.total) == "int32" else DType.F32
        self._place = loops.allocate(TensorSpec.plain((batch.size, op.m.size, op.n.size), type))
        loops.places[name], at = self._place, [axes.flat() for axes in (batch, op.m, op.n)]
        self.op = replace(op, output=name, at=at, batch=batch, epilogue=op.total, where=None)

    def origin(self, at: TileOrigin, part: Expr) -> TileOrigin:
        """Where in the scratch memory that part of a tile's sums goes."""
        return replace(at, batch=at.batch + part * self._whole.batch.size)

    def reduce(self) -> None:
        """Add the launch that sums the parts, always in the same order, and stores the output."""
        op, type = self._whole, type_of(self._whole.total)
        count = op.batch.size * op.m.size * op.n.size
        with self._loops.launch(-(-count // _THREADS), _THREADS) as grid:
            position = bind(cast(grid.block, grid.evaluate.index_type) * _THREADS + grid.thread)
            total, partial = Registers(1, type, 0), grid.view(self._place, type)
            with when(position < count):
                with loop(0, self._parts, unroll=min(self._parts, _LOADS_IN_FLIGHT)) as part:
                    total[0] += partial[cast(part, grid.evaluate.index_type) * count + position]
                at = unflatten(position, [op.batch.size, op.m.size, op.n.size])
                grid.evaluate.store_output(op, at[0], at[1], at[2], total[0])
