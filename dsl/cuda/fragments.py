"""Expressions of a contraction's output at the places of the sums that a thread holds."""

from dataclasses import replace

from tvm import tirx

from tilewright.dsl.cuda import wgmma
from tilewright.dsl.cuda.grid import Grid
from tilewright.dsl.expr import Expr, Var, all_of, cast
from tilewright.dsl.gpu.statements import Registers, bind
from tilewright.dsl.gpu.tiles import TileOrigin
from tilewright.dsl.patterns.contraction import Contraction
from tilewright.dsl.patterns.logits import reads_by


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

    def values(
        self,
        node: Expr,
        total: Var,
        acc: Registers,
        origin: TileOrigin,
        gate: Var | None = None,
        run: int = 0,
    ) -> list[Expr]:
        """An expression at each sum, which `total` stands for. Past an edge, the edge repeats.

        With a `gate`, the second half of the sums are its values at the places of the first. Give a
        `run` if the origin's column is a multiple of 8, and each so many columns from there lie all
        inside or all outside. If that is a multiple of 8 too, their loads share one address.
        """
        count = len(acc) if gate is None else len(acc) // 2
        firsts = {total: 0} if gate is None else {total: 0, gate: count}
        columns = self._roles[2]
        paired = not self._transposed and columns.size % 2 == 0 and len(columns.extents) == 1
        in_runs = paired and run > 0 and run % 8 == 0 and reads_by(node, *columns.extents)
        values = []
        for i in range(0, count, 2):
            if in_runs and 2 * i % run == 0:
                eighths = bind(tirx.min(origin.column + 2 * i, columns.size - run) // 8)
                start = replace(origin, column=eighths * 8 - 2 * i)
            if paired:
                known = self.known(origin, i, 2)
                known |= columns.at(self.index(start, i)[1]) if in_runs else {}
                pair = self.evaluate.lanes(node, known, next(iter(columns.extents)), 2, in_runs)
            else:
                pair = [self.known(origin, i), self.known(origin, i + 1)]
            for j, known in enumerate(pair, i):
                sums = {var: acc[first + j] for var, first in firsts.items()}
                values.append(bind(self.evaluate(node, known | sums)))
        return values

    def at_each(
        self, node: Expr, total: Var, acc: Registers, origin: TileOrigin, is_inside: bool = False
    ) -> list[Expr]:
        """As `values`, for a caller that discards those past the last column. They then need no
        clamp, unless they choose what is read. `is_inside` says that all make one `run`."""
        (column,) = self._roles[2].extents
        if reads_by(node, column):
            return self.values(node, total, acc, origin, run=2 * len(acc) * is_inside)
        own = ({column: self.index(origin, i)[1], total: acc[i]} for i in range(len(acc)))
        return [bind(self.evaluate(node, self.known(origin, i) | x)) for i, x in enumerate(own)]

    def value(self, node: Expr, origin: TileOrigin, i: int) -> Expr:
        """An expression at the place of sum `i`, which reads nothing by its column."""
        (column,) = self._roles[2].extents
        return bind(self.evaluate(node, self.known(origin, i) | {column: self.index(origin, i)[1]}))

    def known(self, origin: TileOrigin, i: int, lanes: int = 1) -> dict[Expr, Expr]:
        """Not public. The output's axes at sum `i`, clamped so that as many `lanes` exist."""
        batch, rows, columns = self._roles
        row, column = self.index(origin, i)
        return (
            batch.at(cast(origin.batch, "int32"))
            | rows.at(tirx.min(row, rows.size - 1))
            | columns.at(tirx.min(column, columns.size - lanes))
        )

    def exists(self, origin: TileOrigin, i: int) -> Expr:
        """Not public. Whether sum `i` lies within the output."""
        row, column = self.index(origin, i)
        end = self._roles[1].size if origin.end is None else origin.end
        return all_of([row < end, column < self._roles[2].size])
