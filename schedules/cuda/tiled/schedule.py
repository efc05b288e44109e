"""Contractions on CUDA cores: strict float32, what wgmma cannot express, and GPUs before Hopper.

Threads evaluate both operands, however they are declared, into tiles of shared memory, one step
ahead of the outer products that each then adds to its own few rows and columns.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, cuda
from tilewright.schedules.cuda.columns.schedule import sum_bias
from tilewright.schedules.cuda.tiled.space import TiledSpace

_SIDE, _THREADS = 16, 256
_RUN = 4  # neighbouring rows or columns of one thread, which one load fetches


def plan(space: TiledSpace, loops: cuda.Loops, c: lang.Config) -> None:
    op = loops.contraction()
    scales = op.a.scale, op.b.scale
    exact = op.a.is_integer and op.b.is_integer and not op.run_of(*scales)
    type = "int32" if exact else "float32"
    a, b = (factor.unscaled() if exact else factor.value() for factor in (op.a, op.b))
    total = lang.variable("total", type)
    op = replace(op, total=total, epilogue=op.finish(cuda.scaled(total, *scales * exact)))
    steps = cuda.ceil_div(op.k.size, c.depth)
    tiles = cuda.TileScheduler(op, c.rows, c.columns, steps, band=8, parts=space.parts(c))
    partials = cuda.PartialSums(loops, op, tiles.parts) if tiles.parts > 1 else None

    with (
        loops.launch(tiles.blocks, _THREADS, resident=2, early=True) as grid,
        tiles.each(grid) as at,
    ):
        a_panel, b_panel = panels = [
            _Panel(grid, op, a, op.m, at.batch, at.row, c.rows, c.depth),
            _Panel(grid, op, b, op.n, at.batch, at.column, c.columns, c.depth),
        ]
        rows, columns = a_panel.own(grid.thread // _SIDE), b_panel.own(grid.thread % _SIDE)
        acc = [cuda.Registers(len(columns), type, 0) for _ in rows]
        grid.admit_next()
        grid.await_inputs()
        first, last = tiles.k_range(grid)
        for panel in panels:
            panel.fetch(first)
        with cuda.loop(first, last) as step:
            for panel in panels:
                panel.publish(step)
            grid.sync()
            for panel in panels:
                panel.fetch(step + 1)
            for k in range(c.depth):
                ys = b_panel.read(step, k, columns)
                for row, x in zip(acc, a_panel.read(step, k, rows), strict=True):
                    for j, y in enumerate(ys):
                        row[j] += x * y
        if partials:
            op, at = partials.op, partials.origin(at, tiles.part(grid))
        for each, row in zip(acc, rows, strict=True):
            for value, column in zip(each, columns, strict=True):
                grid.evaluate.store_output(op, at.batch, at.row + row, at.column + column, value)
    if partials:
        partials.reduce()
    sum_bias(loops)


class _Panel:
    """Two buffers of `k_tile` lines, each of an operand's `size` rows or columns from `first`."""

    def __init__(
        self,
        grid: cuda.Grid,
        op: lang.Contraction,
        operand: Expr,
        outer: lang.Axes,
        batch: Expr,
        first: Expr,
        size: int,
        k_tile: int,
    ) -> None:
        self._grid, self._op, self._operand = grid, op, operand
        self._size, self._k_tile, self._pitch = size, k_tile, 4 * (size + _RUN)
        self._address = grid.shared(2 * k_tile * self._pitch)
        flat = [grid.thread + i for i in range(0, size * k_tile, _THREADS)]
        if cuda.first_step(grid.evaluate.place, operand, [*op.k.extents][-1]) == 1:
            self._spots = [(i // k_tile, i % k_tile) for i in flat]
        elif op.output == "diff_wei":  # A thread finds the sample and pixel of just one k.
            side = _THREADS // k_tile
            self._spots = [
                (grid.thread % side + i, grid.thread // side) for i in range(0, size, side)
            ]
        else:  # Neighbouring threads read neighbouring elements.
            self._spots = [(i % size, i // size) for i in flat]
        lines = (cuda.bind(cuda.least(first + i, outer.size - 1)) for i, _ in self._spots)
        self._known = [op.batch.at(batch) | outer.at(line) for line in lines]
        self._fetched = cuda.Registers(len(flat), lang.type_of(op.total))

    def own(self, position: Expr) -> list[Expr]:
        """The rows or columns of the thread at a position along the block's side."""
        starts = range(0, self._size, _SIDE * _RUN)
        return [position * _RUN + (start + i) for start in starts for i in range(_RUN)]

    def fetch(self, step: Expr) -> None:
        axes, type = self._op.k, self._fetched.type
        for i, ((_, k), known) in enumerate(zip(self._spots, self._known, strict=True)):
            k = cuda.bind(step * self._k_tile + k)
            value = lang.cast(self._grid.evaluate(self._operand, known | axes.at(k)), type)
            self._fetched[i] = lang.guarded(k < axes.size, value)

    def publish(self, step: Expr) -> None:
        for (i, k), value in zip(self._spots, self._fetched, strict=True):
            self._grid.store("shared", self._line(step, k) + 4 * i, [value])

    def read(self, step: Expr, k: int, own: Sequence[Expr]) -> list[Expr]:
        runs = (self._line(step, k) + 4 * i for i in own[::_RUN])
        return [x for run in runs for x in self._grid.load("shared", run, _RUN, self._fetched.type)]

    def _line(self, step: Expr, k: Expr) -> Expr:
        return self._address + (step % 2 * self._k_tile + k) * self._pitch
