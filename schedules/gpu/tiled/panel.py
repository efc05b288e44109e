"""An operand's tile in shared memory, from which 16 x 16 threads take outer products."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, gpu

SIDE, THREADS = 16, 256
RUN = 4
"""Neighbouring rows or columns of one thread, which one load fetches."""


class Panel:
    """Two buffers of `k_tile` lines, each of an operand's `size` rows or columns from `first`."""

    def __init__(
        self,
        grid: gpu.Grid,
        op: lang.Contraction,
        operand: Expr,
        outer: lang.Axes,
        batch: Expr,
        first: Expr,
        size: int,
        k_tile: int,
    ) -> None:
        self._grid, self._op, self._operand = grid, op, operand
        self._size, self._k_tile, self._pitch = size, k_tile, 4 * (size + RUN)
        self._address = grid.shared(2 * k_tile * self._pitch)
        flat = [grid.thread + i for i in range(0, size * k_tile, THREADS)]
        if gpu.first_step(grid.evaluate.place, operand, [*op.k.extents][-1]) == 1:
            self._spots = [(i // k_tile, i % k_tile) for i in flat]
        elif op.output == "diff_wei":  # A thread finds the sample and pixel of just one k.
            side = THREADS // k_tile
            self._spots = [
                (grid.thread % side + i, grid.thread // side) for i in range(0, size, side)
            ]
        else:  # Neighbouring threads read neighbouring elements.
            self._spots = [(i % size, i // size) for i in flat]
        lines = (gpu.bind(gpu.least(first + i, outer.size - 1)) for i, _ in self._spots)
        self._known = [op.batch.at(batch) | outer.at(line) for line in lines]
        self._fetched = gpu.Registers(len(flat), lang.type_of(op.total))

    def own(self, position: Expr) -> list[Expr]:
        """The rows or columns of the thread at a position along the block's side."""
        starts = range(0, self._size, SIDE * RUN)
        return [position * RUN + (start + i) for start in starts for i in range(RUN)]

    def fetch(self, step: Expr) -> None:
        axes, type = self._op.k, self._fetched.type
        for i, ((_, k), known) in enumerate(zip(self._spots, self._known, strict=True)):
            k = gpu.bind(step * self._k_tile + k)
            value = lang.cast(self._grid.evaluate(self._operand, known | axes.at(k)), type)
            self._fetched[i] = lang.guarded(k < axes.size, value)

    def publish(self, step: Expr) -> None:
        for (i, k), value in zip(self._spots, self._fetched, strict=True):
            self._grid.store("shared", self._line(step, k) + 4 * i, [value])

    def read(self, step: Expr, k: int, own: Sequence[Expr]) -> list[Expr]:
        runs = (self._line(step, k) + 4 * i for i in own[::RUN])
        return [x for run in runs for x in self._grid.load("shared", run, RUN, self._fetched.type)]

    def _line(self, step: Expr, k: Expr) -> Expr:
        return self._address + (step % 2 * self._k_tile + k) * self._pitch


def add_products(acc: Sequence[gpu.Registers], xs: Sequence[Expr], ys: Sequence[Expr]) -> None:
    for row, x in zip(acc, xs, strict=True):
        for j, y in enumerate(ys):
            row[j] += x * y


@contextmanager
def staged(grid: gpu.Grid, panels: Sequence[Panel], first: Expr, last: Expr) -> Iterator[Expr]:
    """Run the body for each step along K, with its tiles in place and the next on their way."""
    for panel in panels:
        panel.fetch(first)
    with gpu.loop(first, last) as step:
        for panel in panels:
            panel.publish(step)
        grid.sync()
        for panel in panels:
            panel.fetch(step + 1)
        yield step
