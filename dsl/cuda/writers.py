"""Storing a warp's rows of the output by way of shared memory."""

from collections.abc import Iterator, Sequence
from functools import partial

from tvm import tirx

from tilewright.dsl.cuda import ptx, storage, wgmma
from tilewright.dsl.cuda.grid import WARP, Grid
from tilewright.dsl.cuda.tma import Matrix
from tilewright.dsl.cuda.wgmma import WARP_ROWS
from tilewright.dsl.expr import Expr, all_of, cast, stride_of, variables
from tilewright.dsl.gpu.evaluate import is_contiguous, offset_of
from tilewright.dsl.gpu.grid import GlobalTensor, carrier
from tilewright.dsl.gpu.statements import Registers, bind, loop, when
from tilewright.dsl.gpu.tiles import TileOrigin
from tilewright.dsl.patterns.contraction import Contraction
from tilewright.problems.dtypes import DType
from tilewright.targets.cuda.hardware import BOX_BYTES, LINE

_VECTOR_BYTES = 16


class _Staging:
    """Each warp stages its 16 rows of the output in `buffers` of one line's width."""

    def __init__(self, grid: Grid, type: DType, start: Expr, buffers: int, hopper: bool) -> None:
        self._grid, self._type, self._buffers, self._hopper = grid, type, buffers, hopper
        self._itemsize = type.bits // 8
        self._staging = start + grid.warp * buffers * BOX_BYTES
        self._boxes = 0

    def _split(self, values: Sequence[Expr]) -> Iterator[tuple[list[list[Expr]], int, int]]:
        """Each box's pairs of rounded values, its first column and its width in bytes."""
        per_box = LINE // self._itemsize // 2
        pairs = [storage.pack(self._type, values[i : i + 2]) for i in range(0, len(values), 2)]
        for first in range(0, len(values), per_box):
            box = pairs[first // 2 : (first + per_box) // 2]
            yield box, 2 * first, 4 * len(box) * self._itemsize

    def _stage(self, pairs: Sequence[Sequence[Expr]], buffer: Expr, width: int) -> None:
        lane, itemsize = self._grid.lane, self._itemsize
        address = partial(_staged, buffer, width)
        if itemsize == 2 and self._hopper:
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


class RowWriter(_Staging):
    """Threads store the staged rows in vectors of `unit` bytes, wherever each of the rows lies.
    Even single elements gain by that, as a warp then fills whole sectors of memory."""

    def __init__(self, grid: Grid, op: Contraction, start: Expr, hopper: bool, unit: int) -> None:
        self._op, self._place, self._unit = op, grid.evaluate.place(op.output), unit
        super().__init__(grid, self._place.spec.type, start, 1, hopper)

    @staticmethod
    def unit(place: GlobalTensor, op: Contraction, columns: int) -> int:
        """The bytes of the widest aligned vectors that make up a row and exist as a whole, or 0."""
        if (bits := place.spec.type.bits) not in (8, 16, 32) or not op.n.extents:
            return 0
        *_, (var, size) = op.n.extents.items()
        for lanes in () if var in variables([op.where]) else (16, 8, 4, 2):
            is_whole = size % lanes == columns % lanes == 0 and lanes * bits <= 8 * _VECTOR_BYTES
            if is_whole and is_contiguous(place.spec, op.at, var, lanes):
                return lanes * bits // 8
        return bits // 8 * (stride_of(offset_of(place.spec, op.at), var) == 1)

    def write(self, values: Sequence[Expr], origin: TileOrigin) -> None:
        """Store the 64 rows at an origin, given as wgmma lays out its sums."""
        buffer = bind(self._staging)
        for box, column, width in self._split(values):
            self._stage(box, buffer, width)
            ptx.sync_warp()
            corner = origin.moved(self._grid.warp % 4 * WARP_ROWS, column)
            for row, vector in self._vectors(width // self._unit):
                self._copy(buffer, width, corner, row, vector * self._unit)
            ptx.sync_warp()

    def _vectors(self, per_row: int) -> Iterator[tuple[Expr, Expr]]:
        """Those of a box that this thread stores. If they are many, it keeps to its columns."""
        lane, count = self._grid.lane, WARP_ROWS * per_row
        if self._unit == _VECTOR_BYTES:
            for first in range(0, count, WARP):
                vector = tirx.min(lane + first, count - 1)
                yield vector // per_row, vector % per_row
            return
        across = next((n for n in (2, 4, 8, 16) if n >= per_row), WARP)
        for first in range(0, per_row, WARP):
            vector = bind(tirx.min(lane % across + first, per_row - 1))
            with loop(0, WARP_ROWS * across // WARP, unroll=WARP_ROWS) as turn:
                yield turn * (WARP // across) + lane // across, vector

    def _copy(self, buffer: Expr, width: int, corner: TileOrigin, row: Expr, byte: Expr) -> None:
        """One vector of a staged box, if the output has it."""
        grid, op, evaluate, unit = self._grid, self._op, self._grid.evaluate, self._unit
        source = _staged(buffer, width, row, byte)
        words = grid.load("shared", source, unit // 4) if unit >= 4 else Registers(1, "uint32")
        if unit < 4:
            ptx.run(f"ld.shared.u{8 * unit} %0, [%1]", source, writes=[*words])
        at = corner.moved(row, byte // self._itemsize)
        known = op.batch.at(at.batch) | op.m.at(at.row) | op.n.at(at.column)
        exists = None if op.where is None else evaluate(op.where, known)
        end = op.m.size if at.end is None else at.end
        with when(all_of([at.row < end, at.column < op.n.size, exists])):
            offset = evaluate.offset(self._place, op.at, known)
            address = grid.address(self._place, offset, carrier(self._type))
            if unit < 4:
                ptx.run(f"st.global.u{8 * unit} [%0], %1", address, *words)
            else:
                grid.store("global", address, [*words])

    def drain(self) -> None:
        pass


class BoxWriter(_Staging):
    """TMA stores the staged rows, while the warp goes on."""

    def __init__(self, grid: Grid, matrix: Matrix, start: Expr, buffers: int) -> None:
        super().__init__(grid, matrix.place.spec.type, start, buffers, hopper=True)
        self._matrix = matrix

    @staticmethod
    def takes(matrix: Matrix | None, columns: int) -> bool:
        """Whether both the matrix and tiles of that many columns end on a vector."""
        sizes = (matrix.width * matrix.itemsize, columns * matrix.itemsize) if matrix else (1,)
        return all(size % _VECTOR_BYTES == 0 for size in sizes)

    def write(self, values: Sequence[Expr], origin: TileOrigin) -> None:
        """Store the 64 rows at an origin, given as wgmma lays out its sums."""
        grid, matrix = self._grid, self._matrix
        for box, column, width in self._split(values):
            buffer = self._free_buffer()
            self._stage(box, buffer, width)
            ptx.run("fence.proxy.async.shared::cta")
            ptx.sync_warp()
            at = origin.moved(grid.warp % 4 * WARP_ROWS, column)
            with when(ptx.elected()):
                with when(None if at.end is None else at.row + WARP_ROWS <= at.end):
                    matrix.store(grid, buffer, WARP_ROWS, width, (at.batch, at.row, at.column))
                ptx.run("cp.async.bulk.commit_group")
            if at.end is not None:
                self._write_last_rows(buffer, width, at)

    def drain(self) -> None:
        """Shared memory must outlive the stores that read it."""
        self._await_reads(0)

    def _free_buffer(self) -> Expr:
        buffer = bind(self._staging + self._boxes % self._buffers * BOX_BYTES)
        if self._boxes == 0 or self._boxes >= self._buffers:
            self._await_reads(self._buffers - 1 if self._boxes else 0)
        self._boxes += 1
        return buffer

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


class TransposedBoxWriter(BoxWriter):
    """For sums whose 64 rows are columns of a 16-bit output. A warp's box is 16 columns wide."""

    def write(self, values: Sequence[Expr], origin: TileOrigin) -> None:
        grid, lane, width = self._grid, self._grid.lane, 2 * WARP_ROWS
        for box, row, _ in self._split(values):
            buffer = self._free_buffer()
            own = buffer + (lane // 16 * 8 + lane % 8) * width + lane // 8 % 2 * _VECTOR_BYTES
            for first in range(0, len(box), 4):
                words = [word for (word,) in box[first : first + 4]]
                text = f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {ptx.group(1, 4)}"
                ptx.run(text, own + 4 * first * width, *words)
            ptx.run("fence.proxy.async.shared::cta")
            ptx.sync_warp()
            at = origin.moved(row, grid.warp % 4 * WARP_ROWS)
            with when(ptx.elected()):
                self._matrix.store(grid, buffer, 4 * len(box), width, (at.batch, at.row, at.column))
                ptx.run("cp.async.bulk.commit_group")


def _staged(buffer: Expr, width: int, row: Expr, byte: Expr) -> Expr:
    return buffer + row * width + (byte ^ row % 8 * 16 if width == LINE else byte)
