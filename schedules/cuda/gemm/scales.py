"""Scales that change with each block of K, fetched some steps before their use."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import gcd

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, cuda
from tilewright.problems.errors import UnsupportedError

_QUAD = 4  # So many neighbouring lanes hold the same rows of an accumulator.


class BlockScales:
    """The scales of a consumer's `slabs` of the tile `at` an origin.

    A thread needs a scale of A for each of its rows, and one of B for each block of columns. The
    lanes of a quad need the same ones, so each loads those of another step, and shares them.
    """

    def __init__(
        self,
        grid: cuda.Grid,
        op: lang.Contraction,
        at: cuda.TileOrigin,
        slabs: Sequence[int],
        columns: int,
    ) -> None:
        self._grid, self._op = grid, op
        self._width = gcd(columns, replace(op, k=op.n).run_of(op.b.scale))
        if self._width % 8:
            raise UnsupportedError("a scale of B must stay the same over blocks of 8 columns")
        batch, top = op.batch.at(at.batch), at.row + cuda.fragment_origin(grid)[0]
        rows = [cuda.least(top + row + half, op.m.size - 1) for row in slabs for half in (0, 8)]
        starts = [cuda.least(at.column + j, op.n.size - 1) for j in range(0, columns, self._width)]
        self._rows = len(rows)
        self._scales = [(op.a.scale, batch | op.m.at(row)) for row in rows]
        self._scales += [(op.b.scale, batch | op.n.at(column)) for column in starts]

    @contextmanager
    def loop(self, first: Expr, last: Expr, k_tile: int) -> Iterator[Expr]:
        """Run the body for each step along K, while the scales of the next four are on the way."""
        ahead, rows = cuda.Registers.of(self._load(first, k_tile)), self._rows
        with cuda.loop(first, last, _QUAD) as start:
            of_a, of_b = [*ahead][:rows], [*ahead][rows:]
            self._held = [[cuda.bind(a * b) for b in of_b] for a in of_a]
            for i, value in enumerate(self._load(start + _QUAD, k_tile)):
                ahead[i] = value
            with cuda.loop(0, cuda.least(last - start, _QUAD)) as self._turn:
                yield start + self._turn

    def factors(self) -> list[list[Expr]]:
        """For each slab, the scale of each of a thread's sums at this step of the loop."""
        scales = [[_from_quad(value, self._turn) for value in row] for row in self._held]
        places = list(map(cuda.fragment_position, range(len(scales[0]) * self._width // 2)))
        return [
            [scales[pair + row // 8][column // self._width] for row, column in places]
            for pair in range(0, self._rows, 2)
        ]

    def _load(self, start: Expr, k_tile: int) -> list[Expr]:
        grid, axes = self._grid, self._op.k
        k = axes.at(cuda.least((start + grid.lane % _QUAD) * k_tile, axes.size - 1))
        return [
            cuda.bind(grid.evaluate(lang.cast(1 if scale is None else scale, "float32"), known | k))
            for scale, known in self._scales
        ]


def _from_quad(value: Expr, lane: Expr) -> Expr:
    """A float as that lane, from 0 to 3, of this one's quad holds it."""
    result = cuda.Registers(1)
    cuda.asm("shfl.sync.idx.b32 %0, %1, %2, 0x1c1f, -1", value, lane, writes=[result[0]])
    return result[0]
