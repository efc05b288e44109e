"""From a warpgroup's sums to the output: the declared epilogue, rounding and the stores."""

from collections.abc import Sequence
from functools import partial

from tvm import tirx

from tilewright.dsl.cuda import ptx, storage, wgmma
from tilewright.dsl.cuda.grid import WARP, Grid
from tilewright.dsl.cuda.operands import matrix_at
from tilewright.dsl.cuda.tma import Matrix
from tilewright.dsl.cuda.wgmma import WARP_ROWS
from tilewright.dsl.expr import Expr, Var, all_of, cast
from tilewright.dsl.gpu.evaluate import offset_of
from tilewright.dsl.gpu.statements import Registers, bind, loop, when
from tilewright.dsl.gpu.tiles import TileOrigin
from tilewright.dsl.patterns.contraction import Contraction
from tilewright.problems.errors import InputError
from tilewright.targets.cuda.hardware import BOX_BYTES, LINE

_VECTOR_BYTES = 16


class Fragments:
    """Evaluates expressions of a contraction's output axes at the sums that a thread holds.

    If `transposed`, the rows of wgmma are the columns of the output.
    """

    def __init__(self, grid: Grid, op: Contraction, transposed: bool = False) -> None:
        self.evaluate, self._roles = grid.evaluate, (op.batch, op.m, op.n)
        self._origin, self._transposed = wgmma.fragment_origin(grid), transposed

    def index(self, origin: TileOrigin, i: int) -> tuple[Expr, Expr]:
        """The output's row and column for sum `i` of the tile at an origin."""
        down, across = (
            a + b for a, b in zip(self._origin, wgmma.fragment_position(i), strict=True)
        )
        moved = origin.moved(across, down) if self._transposed else origin.moved(down, across)
        return moved.row, moved.column

    def values(self, node: Expr, total: Var, acc: Registers, origin: TileOrigin) -> list[Expr]:
        """An expression at each sum, which `total` stands for. Past an edge, the edge repeats."""
        columns = self._roles[2]
        paired = not self._transposed and columns.size % 2 == 0 and len(columns.extents) == 1
        values = []
        for i in range(0, len(acc), 2):
            if paired:
                known = self._known(origin, i, 2)
                pair = self.evaluate.lanes(node, known, next(iter(columns.extents)), 2)
            else:
                pair = [self._known(origin, i), self._known(origin, i + 1)]
            values += [bind(self.evaluate(node, pair[j] | {total: acc[i + j]})) for j in range(2)]
        return values

    def _known(self, origin: TileOrigin, i: int, lanes: int = 1) -> dict[Expr, Expr]:
        batch, rows, columns = self._roles
        row, column = self.index(origin, i)
        return (
            batch.at(cast(origin.batch, "int32"))
            | rows.at(tirx.min(row, rows.size - 1))
            | columns.at(tirx.min(column, columns.size - lanes))
        )

    def _inside(self, origin: TileOrigin, i: int) -> Expr:
        row, column = self.index(origin, i)
        end = self._roles[1].size if origin.end is None else origin.end
        return all_of([row < end, column < self._roles[2].size])


class BoxWriter:
    """Each warp stages its 16 rows in `buffers` of one line's width, which TMA then writes."""

    def __init__(self, grid: Grid, matrix: Matrix, warps: int, buffers: int) -> None:
        self._grid, self._matrix, self._buffers = grid, matrix, buffers
        self._staging = (
            grid.shared(warps * buffers * BOX_BYTES, 1024) + grid.warp * buffers * BOX_BYTES
        )
        self._boxes = 0

    @staticmethod
    def takes(matrix: Matrix | None, columns: int) -> bool:
        """Whether both the matrix and tiles of that many columns end on a vector."""
        sizes = (matrix.width * matrix.itemsize, columns * matrix.itemsize) if matrix else (1,)
        return all(size % _VECTOR_BYTES == 0 for size in sizes)

    def write(self, values: Sequence[Expr], origin: TileOrigin) -> None:
        """Store the 64 rows at a origin, given as wgmma lays out its sums."""
        grid, matrix = self._grid, self._matrix
        type, per_box = matrix.place.spec.type, LINE // matrix.itemsize // 2
        pairs = [storage.pack(type, values[i : i + 2]) for i in range(0, len(values), 2)]
        for first in range(0, len(values), per_box):
            box = pairs[first // 2 : (first + per_box) // 2]
            width = 4 * len(box) * matrix.itemsize
            buffer = bind(self._staging + self._boxes % self._buffers * BOX_BYTES)
            if self._boxes == 0 or self._boxes >= self._buffers:
                self._await_reads(self._buffers - 1 if self._boxes else 0)
            self._boxes += 1
            self._stage(box, buffer, width)
            ptx.run("fence.proxy.async.shared::cta")
            ptx.sync_warp()
            at = origin.moved(grid.warp % 4 * WARP_ROWS, 2 * first)
            with when(ptx.elected()):
                with when(None if at.end is None else at.row + WARP_ROWS <= at.end):
                    matrix.store(grid, buffer, WARP_ROWS, width, (at.batch, at.row, at.column))
                ptx.run("cp.async.bulk.commit_group")
            if at.end is not None:
                self._write_last_rows(buffer, width, at)

    def drain(self) -> None:
        """Shared memory must outlive the stores that read it."""
        self._await_reads(0)

    def _write_last_rows(self, buffer: Expr, width: int, at: TileOrigin) -> None:
        """TMA cannot stop at a group's end, so threads store the box that straddles it."""
        grid, matrix, per_row = self._grid, self._matrix, width // _VECTOR_BYTES
        rows = bind(at.end - at.row)
        with when(rows < WARP_ROWS), loop(grid.lane, rows * per_row, WARP) as vector:
            row, byte = vector // per_row, vector % per_row * _VECTOR_BYTES
            column = bind(at.column + byte // matrix.itemsize)
            words = grid.load("shared", _staged(buffer, width, row, byte), 4)
            with when(column < matrix.width):
                offset = cast(at.row + row, "int64") * matrix.lines[1] + cast(column, "int64")
                grid.store("global", grid.address(matrix.place, offset * matrix.itemsize), [*words])

    def _await_reads(self, pending: int) -> None:
        ptx.run(f"cp.async.bulk.wait_group.read {pending}")
        ptx.sync_warp()

    def _stage(self, pairs: Sequence[Sequence[Expr]], buffer: Expr, width: int) -> None:
        lane, itemsize = self._grid.lane, self._matrix.itemsize
        address = partial(_staged, buffer, width)
        if itemsize == 2:
            for first in range(0, len(pairs), 4):
                some = [word for (word,) in pairs[first : first + 4]]
                text = f"stmatrix.sync.aligned.m8n8.x{len(some)}.shared.b16"
                at = address(lane % 16, first * 8 + (lane // 16 * 16 if len(some) == 4 else 0))
                ptx.run(f"{text} [%0], {ptx.group(1, len(some))}", at, *some)
            return
        for i, words in enumerate(pairs):
            row, column = wgmma.fragment_position(2 * i)
            at = address(lane // 4 + row, (lane % 4 * 2 + column) * itemsize)
            if itemsize == 1:
                ptx.run("st.shared.b16 [%0], %1", at, cast(words[0], "uint16"))
            else:
                self._grid.store("shared", at, words)


def _staged(buffer: Expr, width: int, row: Expr, byte: Expr) -> Expr:
    return buffer + row * width + (byte ^ row % 8 * 16 if width == LINE else byte)


class Epilogue:
    """Takes accumulators of that many `columns` through the declared epilogue to the output.

        for each sum that the thread holds:  dst[row, column] = round(op.epilogue(sum))

    With `buffers`, each of the first `warps` has that many 2 KiB buffers of shared memory, from
    which TMA stores while the warp goes on. Without, or if the output's rows do not end on 16
    bytes, each thread stores its own elements. `transposed` is as for `Fragments`.
    """

    def __init__(
        self,
        grid: Grid,
        op: Contraction,
        columns: int,
        warps: int = 0,
        buffers: int = 0,
        transposed: bool = False,
    ) -> None:
        for f in (op.a, op.b):
            if f.zero is not None or (f.scale is not None and not op.run_of(f.scale)):
                raise InputError("an operand has a scale or zero point; use loops.hoist_scales(op)")
        self._grid, self._op, self._place = grid, op, grid.evaluate.place(op.output)
        self._offset, self._columns = offset_of(self._place.spec, op.at), columns
        self.fragments, self._writer = Fragments(grid, op, transposed), None
        matrix = matrix_at(self._place, op.at, op.batch, op.m, op.n)
        if buffers and op.where is None and matrix and BoxWriter.takes(matrix, columns):
            self._writer = BoxWriter(grid, matrix, warps or grid.threads // 32, buffers)
            grid.missing[self] = "drain() of an epilogue that has buffers"

    def store(self, acc: Registers, origin: TileOrigin) -> None:
        """Finish and store the 64 rows at an origin. Nothing past the output, or past the
        origin's `end`, is written."""
        op, fragments, evaluate = self._op, self.fragments, self._grid.evaluate
        if self._writer and 2 * len(acc) != self._columns:
            raise InputError(f"this epilogue stores {self._columns} columns, not {2 * len(acc)}")
        values = fragments.values(op.epilogue, op.total, acc, origin)
        if self._writer:
            self._writer.write(values, origin)
            return
        for i, value in enumerate(values):
            known = fragments._known(origin, i)
            exists = None if op.where is None else evaluate(op.where, known)
            with when(all_of([fragments._inside(origin, i), exists])):
                evaluate.store(self._place, evaluate(self._offset, known), [value])

    def drain(self) -> None:
        """Wait for the stores that still read shared memory. The consumers must end with this."""
        if self._writer:
            self._grid.missing.pop(self, None)
            self._writer.drain()
