"""Which tiles of the output a block computes, and how a cluster shares the work on them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar

from tvm import tirx

from tilewright.dsl.expr import Expr
from tilewright.dsl.gpu.evaluate import Evaluator
from tilewright.dsl.gpu.grid import Grid
from tilewright.dsl.gpu.statements import bind, loop
from tilewright.dsl.patterns.contraction import Contraction
from tilewright.problems.errors import InputError
from tilewright.problems.sizes import greatest
from tilewright.targets.sizes import ceil_div


@dataclass(frozen=True)
class TileOrigin:
    """Where a tile of the output starts: its flat `batch` index, its `row` and its `column`.

    In a grouped matmul, the rows from `end` on belong to other groups.
    """

    batch: Expr
    row: Expr
    column: Expr
    end: Expr | None = None

    def moved(self, rows: Expr = 0, columns: Expr = 0) -> "TileOrigin":
        """The origin that lies so many rows down and columns across."""
        return replace(self, row=self.row + rows, column=self.column + columns)


@dataclass(frozen=True)
class Multicast:
    """This block is number `rank` of the `count` in `mask` that want the same operand tile."""

    count: int = 1
    rank: Expr = 0
    mask: Expr = 1


@dataclass(eq=False)
class TileScheduler:
    """Deals out a contraction's output among blocks, in tiles of `rows` by `columns`.

    The sum has `k_tiles` steps. A cluster takes a patch of tiles, `down` by `across`, or else one
    tile whose steps it `split`s. Patches are visited down bands that are `band` of them high, as by
    CUTLASS's swizzle, so that those under way share their operands in L2. With `parts`, so many
    clusters each take a part of the steps for the same patch, and `PartialSums` adds them up.
    If K is not split, `depth` may give the fewer steps that the tiles of a batch index need.
    """

    op: Contraction
    rows: int
    columns: int
    k_tiles: int
    down: int = 1
    across: int = 1
    split: int = 1
    band: int = 1
    parts: int = 1
    depth: Callable[[Evaluator, Expr], Expr] | None = None

    _pattern: ClassVar[type[Contraction]] = Contraction

    def __post_init__(self) -> None:
        if type(self.op) is not self._pattern:
            raise InputError("a grouped contraction, and no other, takes a GroupedTileScheduler")

    @property
    def cluster(self) -> int:
        """The number of blocks in a cluster."""
        return self.down * self.across * self.split

    @property
    def blocks(self) -> int:
        """The number of blocks that it takes to do every tile at once."""
        return self.op.batch.size * self._height * self._width * self.cluster * self.parts

    @property
    def _height(self) -> int:
        return ceil_div(self.op.m.size, self.rows * self.down)

    @property
    def _width(self) -> int:
        return ceil_div(self.op.n.size, self.columns * self.across)

    def start(self, grid: Grid) -> None:
        """Prepare for `each`, in all of a block's threads. Only a grouped scheduler needs it."""

    @contextmanager
    def each(self, grid: Grid, first: Expr = 0, every: int = 1) -> Iterator[TileOrigin]:
        """Run the body for each of this block's tiles, or for one in `every` from its `first`.

            with tiles.each(grid) as at: ...    ->  for (t = block; t < tiles; t += blocks) { ... }

        In a launch that is not persistent, a block has one tile and there is no loop.
        """
        if grid.cluster != self.cluster or (grid.blocks != self.blocks and not grid.persistent):
            raise InputError(f"these tiles need launch({self.blocks}, ..., cluster={self.cluster})")
        if self.parts > 1 and (grid.persistent or self._pattern is not Contraction):
            raise InputError("tiles in parts are neither grouped nor for a persistent launch")
        self._patch = patch = grid.block // self.cluster // self.parts
        with self._patches(grid) as count:
            if not grid.persistent:
                yield self._origin(grid, patch)
                return
            clusters = grid.launched() // self.cluster
            with loop(patch + first * clusters, count, every * clusters) as self._patch:
                yield self._origin(grid, self._patch)

    def k_range(self, grid: Grid) -> tuple[Expr, Expr]:
        """This block's first step along K, and the one after its last."""
        if (count := self.split * self.parts) == 1:
            return 0, self._steps(grid, self._patch) if self.depth else self.k_tiles
        share = self.part(grid) * self.split + grid.block % self.split
        return bind(share * self.k_tiles // count), bind((share + 1) * self.k_tiles // count)

    def first_steps(self, grid: Grid) -> Expr:
        """How many steps the block's first tile has."""
        return self._steps(grid, grid.block // self.cluster)

    def next_steps(self, grid: Grid) -> Expr:
        """Within `each`, how many steps the block's next tile has, whoever computes it."""
        if not self.depth:
            return self.k_tiles
        return self._steps(grid, self._patch + grid.launched() // self.cluster)

    def part(self, grid: Grid) -> Expr:
        """Which of the `parts` this block's cluster sums."""
        return grid.block // self.cluster % self.parts if self.parts > 1 else 0

    def multicasts(self, grid: Grid) -> tuple[Multicast, Multicast]:
        """The blocks of the cluster that share this one's tile of A, and those that share its B."""
        row, column = self._within(grid)
        same_row = sum(1 << self.down * i for i in range(self.across))
        same_column = (1 << self.down) - 1
        return (
            Multicast(self.across, column, same_row << row),
            Multicast(self.down, row, same_column << column * self.down),
        )

    def _steps(self, grid: Grid, patch: Expr) -> Expr:
        batch = patch // (self._height * self._width)
        return bind(self.depth(grid.evaluate, batch)) if self.depth else self.k_tiles

    def _within(self, grid: Grid) -> tuple[Expr, Expr]:
        row = grid.block % self.down if self.down > 1 else 0
        return row, grid.block // self.down % self.across if self.across > 1 else 0

    @contextmanager
    def _patches(self, grid: Grid) -> Iterator[Expr]:
        """Give their number, in the blocks that may have one."""
        yield self.blocks // self.cluster

    def _origin(self, grid: Grid, patch: Expr) -> TileOrigin:
        count, band = self._height * self._width, min(self.band, greatest(self._height))
        batch, patch = bind(patch // count), bind(patch % count)
        return TileOrigin(batch, *self._banded(grid, patch, self._height, band))

    def _banded(self, grid: Grid, patch: Expr, patches: Expr, band: int) -> tuple[Expr, Expr]:
        """The row and column of this block's tile, in a matrix that is so many `patches` high."""
        top, rest = bind(patch // (band * self._width) * band), bind(patch % (band * self._width))
        whole = isinstance(patches, int) and patches % band == 0
        height = band if whole else bind(tirx.min(patches - top, band))
        row, column = self._within(grid)
        row += (top + tirx.truncmod(rest, height)) * self.down
        column += tirx.truncdiv(rest, height) * self.across
        return bind(row * self.rows), bind(column * self.columns)
