"""The weights of a product and those of its gate, side by side in one tile."""

from collections.abc import Sequence

from tilewright.dsl.cuda.grid import Grid
from tilewright.dsl.cuda.operands import Operand
from tilewright.dsl.cuda.tma import ALONE, SharedTile
from tilewright.dsl.expr import Expr
from tilewright.dsl.gpu.tiles import Multicast
from tilewright.problems.errors import UnsupportedError


class OperandPair(Operand):
    """Two Bs of one shape and layout as one. Each fills half of a tile's columns, from the same
    origin on, so that a thread holds the sums of both for its elements."""

    def __init__(self, first: Operand, second: Operand) -> None:
        super().__init__(first.matrix, first.k_tile, first.transposed)
        self._halves = first, second

    def load(
        self,
        grid: Grid,
        tile: SharedTile,
        at: Sequence[Expr],
        barrier: Expr,
        multicast: Multicast = ALONE,
    ) -> None:
        size = tile.width // self.matrix.itemsize if self.transposed else tile.lines
        if (
            2 * self.tile(0, size // 2).nbytes != tile.nbytes
            or self._halves[1].transposed != self.transposed
        ):
            raise UnsupportedError("a pair's operands must lie alike, and each fill whole panels")
        for i, half in enumerate(self._halves):
            own = half.tile(tile.address + i * tile.nbytes // 2, size // 2)
            half.load(grid, own, at, barrier, multicast)

    def arriving(self, size: int, outer: Expr, end: Expr | None = None, parts: int = 1) -> Expr:
        return sum(half.arriving(size // 2, outer, end, parts) for half in self._halves)
