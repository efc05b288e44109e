"""From a warpgroup's sums to the output: the declared epilogue, rounding and the stores."""

from collections.abc import Sequence

from tvm import tirx

from tilewright.dsl.cuda import ptx, storage, wgmma
from tilewright.dsl.cuda.evaluate import Evaluator, offset_of
from tilewright.dsl.cuda.grid import Grid
from tilewright.dsl.cuda.ir import Registers, all_of, cast, let, when
from tilewright.dsl.cuda.operands import matrix_at
from tilewright.dsl.cuda.program import CudaProgram
from tilewright.dsl.cuda.tiles import TileOrigin
from tilewright.dsl.cuda.tma import Matrix
from tilewright.dsl.cuda.wgmma import WARP_ROWS
from tilewright.dsl.expr import Expr, Var
from tilewright.dsl.patterns.contraction import Axes, Contraction
from tilewright.targets.cuda.hardware import BOX_BYTES, LINE

_VECTOR_BYTES = 16


class Fragments:
    """Evaluates expressions of the output's axes at the elements whose sums a thread holds.

    The roles are the batch, row and column axes. If `transposed`, wgmma's rows are the columns.
    """

    def __init__(
        self, evaluate: Evaluator, roles: Sequence[Axes], transposed: bool = False
    ) -> None:
        self.evaluate, self._roles, self._transposed = evaluate, roles, transposed
        self._origin = wgmma.origin(evaluate.grid)

    def index(self, corner: TileOrigin, i: int) -> tuple[Expr, Expr]:
        """The row and column of sum `i`."""
        down, across = (a + b for a, b in zip(self._origin, wgmma.position(i), strict=True))
        moved = corner.moved(across, down) if self._transposed else corner.moved(down, across)
        return moved.row, moved.column

    def values(self, node: Expr, total: Var, sums: Registers, corner: TileOrigin) -> list[Expr]:
        """The expression for each sum. Past the output's edges, the last element stands in."""
        columns = self._roles[2]
        paired = not self._transposed and columns.size % 2 == 0 and len(columns.extents) == 1
        values = []
        for i in range(0, len(sums), 2):
            if paired:
                known = self.known(corner, i, 2)
                pair = self.evaluate.lanes(node, known, next(iter(columns.extents)), 2)
            else:
                pair = [self.known(corner, i), self.known(corner, i + 1)]
            values += [let(self.evaluate(node, pair[j] | {total: sums[i + j]})) for j in range(2)]
        return values

    def known(self, corner: TileOrigin, i: int, lanes: int = 1) -> dict[Expr, Expr]:
        batch, rows, columns = self._roles
        row, column = self.index(corner, i)
        return (
            batch.at(cast("int32", corner.batch))
            | rows.at(tirx.min(row, rows.size - 1))
            | columns.at(tirx.min(column, columns.size - lanes))
        )

    def inside(self, corner: TileOrigin, i: int) -> Expr:
        row, column = self.index(corner, i)
        return all_of(row < self._roles[1].size, column < self._roles[2].size)


class BoxWriter:
    """Each warp stages its 16 rows in `buffers` of one line's width, which TMA then writes."""

    def __init__(self, grid: Grid, matrix: Matrix, warps: int, buffers: int) -> None:
        self._grid, self._matrix, self._buffers = grid, matrix, buffers
        self._room = (
            grid.shared(warps * buffers * BOX_BYTES, 1024) + grid.warp * buffers * BOX_BYTES
        )
        self._boxes = 0

    @staticmethod
    def takes(matrix: Matrix | None, columns: int) -> bool:
        """Whether both the matrix and tiles of that many columns end on a vector."""
        sizes = (matrix.width * matrix.itemsize, columns * matrix.itemsize) if matrix else (1,)
        return all(size % _VECTOR_BYTES == 0 for size in sizes)

    def write(self, values: Sequence[Expr], corner: TileOrigin) -> None:
        """Store the 64 rows at a corner, given as wgmma lays out its sums."""
        grid, matrix = self._grid, self._matrix
        type, per_box = matrix.place.spec.type, LINE // matrix.itemsize // 2
        pairs = [storage.pack(type, values[i : i + 2]) for i in range(0, len(values), 2)]
        for first in range(0, len(values), per_box):
            box = pairs[first // 2 : (first + per_box) // 2]
            width = 4 * len(box) * matrix.itemsize
            buffer = let(self._room + self._boxes % self._buffers * BOX_BYTES)
            if self._boxes == 0 or self._boxes >= self._buffers:
                self._await_reads(self._buffers - 1 if self._boxes else 0)
            self._boxes += 1
            self._stage(box, buffer, width)
            ptx.run("fence.proxy.async.shared::cta")
            ptx.sync_warp()
            with when(ptx.elected()):
                at = corner.moved(grid.warp % 4 * WARP_ROWS, 2 * first)
                matrix.store(grid, buffer, WARP_ROWS, width, (at.batch, at.row, at.column))

    def drain(self) -> None:
        """Shared memory must outlive the stores that read it."""
        self._await_reads(0)

    def _await_reads(self, pending: int) -> None:
        ptx.run(f"cp.async.bulk.wait_group.read {pending}")
        ptx.sync_warp()

    def _stage(self, pairs: Sequence[Sequence[Expr]], buffer: Expr, width: int) -> None:
        lane, itemsize = self._grid.lane, self._matrix.itemsize

        def address(row: Expr, byte: Expr) -> Expr:
            return buffer + row * width + (byte ^ row % 8 * 16 if width == LINE else byte)

        if itemsize == 2:
            for first in range(0, len(pairs), 4):
                some = [word for (word,) in pairs[first : first + 4]]
                text = f"stmatrix.sync.aligned.m8n8.x{len(some)}.shared.b16"
                at = address(lane % 16, first * 8 + (lane // 16 * 16 if len(some) == 4 else 0))
                ptx.run(f"{text} [%0], {ptx.group(1, len(some))}", at, *some)
            return
        for i, words in enumerate(pairs):
            row, column = wgmma.position(2 * i)
            at = address(lane // 4 + row, (lane % 4 * 2 + column) * itemsize)
            if itemsize == 1:
                ptx.run("st.shared.b16 [%0], %1", at, cast("uint16", words[0]))
            else:
                ptx.store("shared", at, words)


class Epilogue:
    """Finishes a contraction: `result` is its output in terms of the axes and of `total`.

    With `buffers`, for each of `warps`, stores go through TMA wherever the output allows.
    """

    def __init__(
        self,
        program: CudaProgram,
        grid: Grid,
        op: Contraction,
        result: Expr,
        total: Var,
        columns: int,
        warps: int = 0,
        buffers: int = 0,
        transposed: bool = False,
    ) -> None:
        self._result, self._total, self._place = result, total, program.places[op.output]
        self._offset, roles = offset_of(self._place.spec, op.at), (op.batch, op.m, op.n)
        self.fragments = Fragments(program.evaluator(grid), roles, transposed)
        matrix = matrix_at(self._place, op.at, *roles)
        self._where, self._writer = op.where, None
        if buffers and op.where is None and matrix and BoxWriter.takes(matrix, columns):
            self._writer = BoxWriter(grid, matrix, warps, buffers)

    def store(self, sums: Registers, corner: TileOrigin) -> None:
        fragments, evaluate = self.fragments, self.fragments.evaluate
        values = fragments.values(self._result, self._total, sums, corner)
        if self._writer:
            self._writer.write(values, corner)
            return
        for i, value in enumerate(values):
            known = fragments.known(corner, i)
            exists = True if self._where is None else evaluate(self._where, known)
            with when(all_of(fragments.inside(corner, i), exists)):
                evaluate.store(self._place, evaluate(self._offset, known), [value])

    def drain(self) -> None:
        if self._writer:
            self._writer.drain()
