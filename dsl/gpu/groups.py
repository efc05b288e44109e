"""The tiles of a grouped matmul, whose groups are known only on the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import tirx

from tilewright.dsl.expr import Expr, cast, clamp
from tilewright.dsl.gpu.grid import Grid
from tilewright.dsl.gpu.statements import Registers, bind, loop, select, when
from tilewright.dsl.gpu.tiles import TileOrigin, TileScheduler
from tilewright.dsl.patterns.grouped import GroupedContraction
from tilewright.problems.errors import InputError
from tilewright.problems.sizes import Size, greatest, smaller
from tilewright.targets.sizes import ceil_div

_ENTRY_BYTES = 8


class GroupedTileScheduler(TileScheduler):
    """A `TileScheduler` for `loops.contraction(grouped=True)`, as in CUTLASS's grouped GEMM.

    Each group's tiles start at its first row, and an empty group has none. A tile's origin has the
    group as its `batch`, and the row at which the group ends as its `end`. An offset is raised to
    the one before it and lowered to the number of rows, so each row is in exactly one group.
    """

    op: GroupedContraction
    _pattern = GroupedContraction

    @property
    def blocks(self) -> int:
        """Enough blocks to do every tile at once, whatever the offsets."""
        rows, high = self.op.m.size, self.rows * self.down
        patches = (rows + smaller(rows, self.op.batch.size) * (high - 1)) // high
        return patches * self._width * self.cluster

    def start(self, grid: Grid) -> None:
        """Wait for the inputs, and note in shared memory each group's first row and first patch.

        All of a block's threads must call this together, before `each`. It takes 8 bytes a group.
        """
        groups, rows, high = self.op.batch.size, self.op.m.size, self.rows * self.down
        rows = cast(rows, "int32") if isinstance(rows, Size) else rows
        self._table = grid.shared(_ENTRY_BYTES * (groups + 1), _ENTRY_BYTES)
        grid.await_inputs()
        with loop(grid.thread, groups + 1, grid.threads) as group:
            offset = grid.evaluate(self.op.end, self.op.batch.at(tirx.max(group - 1, 0)))
            row = select(group == groups, rows, select(group == 0, 0, clamp(offset, 0, rows)))
            grid.store("shared", self._entry(group), [row])
        grid.sync()
        before, last = Registers(2, "int32", 0), grid.warp_size - 1
        with when(grid.warp == 0), loop(0, groups + 1, grid.warp_size) as first:
            group, row = bind(first + grid.lane), Registers(1, "int32", rows)
            with when(group <= groups):
                grid.read_shared(self._entry(group), row)
            start = _scan(grid, tirx.max(row[0], before[0]), tirx.max)
            above = select(grid.lane == 0, before[0], _below(grid, start, 1))
            patch = bind(before[1] + _scan(grid, (start - above + high - 1) // high, tirx.Add))
            with when(group <= groups):
                grid.store("shared", self._entry(group), [start, patch])
            before[0], before[1] = (grid.shuffle(x, last, xor=False) for x in (start, patch))
        grid.sync()
        _, height = grid.load("shared", self._entry(groups), 2, "int32")
        self._count = bind(grid.shuffle(height, 0, xor=False) * self._width)

    @contextmanager
    def _patches(self, grid: Grid) -> Iterator[Expr]:
        if not hasattr(self, "_count"):
            raise InputError("call start() of a GroupedTileScheduler before each()")
        with when(None if grid.persistent else grid.block // self.cluster < self._count):
            yield self._count

    def _origin(self, grid: Grid, patch: Expr) -> TileOrigin:
        """Bisect for the last group that starts at or before the patch."""
        group, last = tirx.const(0, "int32"), self.op.batch.size - 1
        for bit in reversed(range(last.bit_length())):
            probe = bind(tirx.min(group + (1 << bit), last))
            _, top = grid.load("shared", self._entry(probe), 2, "int32")
            group = bind(select(top * self._width <= patch, probe, group))
        start, top = grid.load("shared", self._entry(group), 2, "int32")
        end, bottom = grid.load("shared", self._entry(group + 1), 2, "int32")
        band = min(self.band, ceil_div(greatest(self.op.m.size), self.rows * self.down))
        row, column = self._banded(grid, bind(patch - top * self._width), bottom - top, band)
        return TileOrigin(group, bind(start + row), column, bind(end))

    def _entry(self, group: Expr) -> Expr:
        return self._table + _ENTRY_BYTES * group


def _below(grid: Grid, value: Expr, lanes: int) -> Expr:
    return grid.shuffle(value, tirx.max(grid.lane - lanes, 0), xor=False)


def _scan(grid: Grid, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """Combine each lane's value with those of all the lanes before it."""
    value = bind(value)
    for lanes in (1 << bit for bit in range(grid.warp_size.bit_length() - 1)):
        value = bind(select(grid.lane < lanes, value, combine(value, _below(grid, value, lanes))))
    return value
