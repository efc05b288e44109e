"""Which tiles of the output a block computes, and how a cluster shares the work on them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from tilewright.dsl.cuda import ptx
from tilewright.dsl.cuda.grid import Grid
from tilewright.dsl.cuda.ir import Registers, let, loop
from tilewright.dsl.cuda.tma import Share
from tilewright.dsl.expr import Expr
from tilewright.targets.cuda.hardware import ceil_div, owners


@dataclass(frozen=True)
class TileOrigin:
    """Where a tile starts."""

    batch: Expr
    row: Expr
    column: Expr

    def moved(self, rows: Expr = 0, columns: Expr = 0) -> "TileOrigin":
        return TileOrigin(self.batch, self.row + rows, self.column + columns)


@dataclass(frozen=True)
class Tiling:
    """A cluster takes a patch of tiles, `down` by `across`, or one tile whose sum it `split`s.

    Patches are visited down bands of `band` of them, so that those under way share operands in L2.
    """

    sizes: tuple[int, int, int]
    rows: int
    columns: int
    steps: int
    down: int = 1
    across: int = 1
    split: int = 1
    band: int = 1

    @property
    def cluster(self) -> int:
        return self.down * self.across * self.split

    @property
    def blocks(self) -> int:
        """How many it takes to do every tile at once."""
        return self.sizes[0] * self._height * self._width * self.cluster

    @property
    def _height(self) -> int:
        return ceil_div(self.sizes[1], self.rows * self.down)

    @property
    def _width(self) -> int:
        return ceil_div(self.sizes[2], self.columns * self.across)

    @contextmanager
    def each(self, grid: Grid, first: Expr = 0, every: int = 1) -> Iterator[TileOrigin]:
        """This block's tiles: all, or one in `every` from its `first`."""
        patch = grid.block // self.cluster
        if not grid.persistent:
            yield self._corner(grid, patch)
            return
        clusters = ptx.special("nctaid.x") // self.cluster
        with loop(patch + first * clusters, self.blocks // self.cluster, every * clusters) as patch:
            yield self._corner(grid, patch)

    def span(self, grid: Grid) -> tuple[Expr, Expr]:
        """This block's first step along the sum, and the one after its last."""
        if self.split == 1:
            return 0, self.steps
        part = grid.block % self.split
        return let(part * self.steps // self.split), let((part + 1) * self.steps // self.split)

    def shares(self, grid: Grid) -> tuple[Share, Share]:
        """Who else needs this block's left tile, and who its right."""
        row, column = self._within(grid)
        same_row = sum(1 << self.down * i for i in range(self.across))
        same_column = (1 << self.down) - 1
        return (
            Share(self.across, column, same_row << row),
            Share(self.down, row, same_column << column * self.down),
        )

    def _within(self, grid: Grid) -> tuple[Expr, Expr]:
        row = grid.block % self.down if self.down > 1 else 0
        return row, grid.block // self.down % self.across if self.across > 1 else 0

    def _corner(self, grid: Grid, patch: Expr) -> TileOrigin:
        count, band = self._height * self._width, min(self.band, self._height)
        batch, patch = let(patch // count), let(patch % count)
        top, rest = let(patch // (band * self._width) * band), let(patch % (band * self._width))
        height = let(tirx.min(self._height - top, band)) if self._height % band else band
        row, column = self._within(grid)
        row += (top + tirx.truncmod(rest, height)) * self.down
        column += tirx.truncdiv(rest, height) * self.across
        return TileOrigin(batch, let(row * self.rows), let(column * self.columns))


def add_across_cluster(
    grid: Grid, slabs: Sequence[Registers], threads: int, room: Expr
) -> tuple[list[Registers], Expr, Expr]:
    """Add up the sums that the first `threads` of each block hold, by way of shared memory that
    is no longer needed. It takes two cluster syncs, and always adds in the same order.

    The columns are dealt out among the blocks. Gives this block's totals, the column that they
    start at, and whether it has any.
    """
    split, rank = grid.cluster, let(grid.block % grid.cluster)
    takers = owners(2 * len(slabs[0]), split)
    count = len(slabs[0]) // takers

    def slot(sender: Expr, slab: int, first: int) -> Expr:
        return (((sender * len(slabs) + slab) * count + first) // 4 * threads + grid.thread) * 16

    ptx.sync_cluster()
    for taker in range(takers):
        there = let(ptx.in_block(room + slot(rank, 0, 0), taker))
        for s, sums in enumerate(slabs):
            for first in range(0, count, 4):
                words = [sums[taker * count + first + i] for i in range(4)]
                ptx.store("shared::cluster", there + (s * count + first) * threads * 4, words)
    ptx.sync_cluster()
    totals = [Registers(count, sums.type, 0) for sums in slabs]
    for sender in range(split):
        for s, total in enumerate(totals):
            for first in range(0, count, 4):
                sent = ptx.load("shared", room + slot(sender, s, first), 4, total.type)
                for i in range(4):
                    total[first + i] += sent[i]
    return totals, let(rank * 2 * count), rank < takers if takers < split else True
