"""From a warpgroup's sums to the output: the declared epilogue, rounding and the stores."""

from math import gcd

from tilewright.dsl.cuda.fragments import Fragments
from tilewright.dsl.cuda.grid import WARP, Grid
from tilewright.dsl.cuda.operands import matrix_at
from tilewright.dsl.cuda.writers import BoxWriter, RowWriter, TransposedBoxWriter
from tilewright.dsl.expr import Expr, all_of, reads_in, variables
from tilewright.dsl.gpu.evaluate import offset_of
from tilewright.dsl.gpu.statements import Registers, when
from tilewright.dsl.gpu.tiles import TileOrigin
from tilewright.dsl.patterns.contraction import Contraction
from tilewright.dsl.patterns.grouped import GroupedContraction
from tilewright.problems.errors import InputError
from tilewright.problems.sizes import factor
from tilewright.targets.cuda.hardware import BOX_BYTES


class Epilogue:
    """Takes accumulators of that many `columns` through the declared epilogue to the output.

        for each sum that the thread holds:  dst[row, column] = round(op.epilogue(sum))

    With `buffers`, each of the first `warps` has that many 2 KiB buffers of shared memory, from
    which TMA stores while the warp goes on. Without, or if the output's rows do not end on 16
    bytes, each thread stores its own elements. `transposed` is as for `Fragments`.

    With `scatter`, rows that TMA cannot store are staged too, and a warp's threads store them side
    by side. That needs no TMA at all if the buffers are `borrowed` shared memory, one a warp.

    Say that it is `aligned` if every origin's column is a multiple of `columns`. What the epilogue
    reads then takes far fewer registers and instructions.
    """

    def __init__(
        self,
        grid: Grid,
        op: Contraction,
        columns: int,
        warps: int = 0,
        buffers: int = 0,
        transposed: bool = False,
        scatter: bool = False,
        borrowed: Expr | None = None,
        aligned: bool = False,
    ) -> None:
        for f in (op.a, op.b):
            if f.zero is not None or (f.scale is not None and not op.run_of(f.scale)):
                raise InputError("an operand has a scale or zero point; use loops.hoist_scales(op)")
        self._grid, self._op, self._place = grid, op, grid.evaluate.place(op.output)
        self._offset, self._columns = offset_of(self._place.spec, op.at), columns
        self.fragments = Fragments(grid, op, transposed)
        self._run = gcd(factor(op.n.size), columns) if aligned else 0
        self._writer: BoxWriter | RowWriter | None = None
        matrix = matrix_at(self._place, op.at, op.batch, op.m, op.n)
        room = (warps or grid.threads // WARP) * BOX_BYTES
        grouped = isinstance(op, GroupedContraction)
        if transposed and (self._place.spec.type.bits != 16 or columns % 16 or grouped):
            return
        if buffers and op.where is None and matrix and BoxWriter.takes(matrix, columns):
            writer = TransposedBoxWriter if transposed else BoxWriter
            self._writer = writer(grid, matrix, grid.shared(buffers * room, 1024), buffers)
            grid.missing[self] = "drain() of an epilogue that has buffers"
        elif scatter and not transposed and (unit := RowWriter.unit(self._place, op, columns)):
            start = grid.shared(room, 1024) if borrowed is None else borrowed
            self._writer = RowWriter(grid, op, start, borrowed is None, unit)

    def prefetch(self, origin: TileOrigin, rows: int) -> None:
        """In one thread, start bringing into L2 what the epilogue of that many rows will read of
        matrices, such as a residual. Its threads then do not wait for memory."""
        op, grid = self._op, self._grid
        for tensor, at in reads_in(op.epilogue):
            used = variables(at)
            if all(used & axes.extents.keys() for axes in (op.m, op.n)) and (
                matrix := matrix_at(grid.evaluate.place(tensor), at, op.batch, op.m, op.n)
            ):
                corner = origin.batch, origin.row, origin.column
                matrix.prefetch(grid, rows, self._columns, corner)

    def store(self, acc: Registers, origin: TileOrigin, gate: Contraction | None = None) -> None:
        """Finish and store the 64 rows at an origin. Nothing past the output, or past the
        origin's `end`, is written. With a `gate`, the second half of the sums are that's."""
        op, fragments, evaluate = self._op, self.fragments, self._grid.evaluate
        second = gate.total if gate else None
        values = fragments.values(op.epilogue, op.total, acc, origin, second, self._run)
        if self._writer and 2 * len(values) != self._columns:
            raise InputError(f"this epilogue stores {self._columns} columns, not {2 * len(values)}")
        if self._writer:
            self._writer.write(values, origin)
            return
        for i, value in enumerate(values):
            known = fragments.known(origin, i)
            exists = None if op.where is None else evaluate(op.where, known)
            with when(all_of([fragments.exists(origin, i), exists])):
                evaluate.store(self._place, evaluate(self._offset, known), [value])

    def drain(self) -> None:
        """Wait for the stores that still read shared memory. The consumers must end with this."""
        if self._writer:
            self._grid.missing.pop(self, None)
            self._writer.drain()
