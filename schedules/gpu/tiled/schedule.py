"""Contractions without matrix units: strict float32, and whatever else those cannot take.

Threads evaluate both operands, however they are declared, into tiles of shared memory, one step
ahead of the outer products that each then adds to its own few rows and columns.
"""

from dataclasses import replace

from tilewright.dsl import lang
from tilewright.dsl.lang import gpu
from tilewright.schedules.gpu.columns.schedule import sum_bias
from tilewright.schedules.gpu.tiled.panel import SIDE, THREADS, Panel, add_products, staged
from tilewright.schedules.gpu.tiled.space import TiledSpace


def plan(space: TiledSpace, loops: gpu.Loops, c: lang.Config) -> None:
    op = loops.contraction()
    scales = op.a.scale, op.b.scale
    exact = op.a.is_integer and op.b.is_integer and not op.run_of(*scales)
    type = "int32" if exact else "float32"
    a, b = (factor.unscaled() if exact else factor.value() for factor in (op.a, op.b))
    total = lang.variable("total", type)
    op = replace(op, total=total, epilogue=op.finish(gpu.scaled(total, *scales * exact)))
    steps = gpu.ceil_div(op.k.size, c.depth)
    tiles = gpu.TileScheduler(op, c.rows, c.columns, steps, band=8, parts=space.parts(c))
    partials = gpu.PartialSums(loops, op, tiles.parts) if tiles.parts > 1 else None

    with (
        loops.launch(tiles.blocks, THREADS, resident=2, early=True) as grid,
        tiles.each(grid) as at,
    ):
        a_panel, b_panel = panels = [
            Panel(grid, op, a, op.m, at.batch, at.row, c.rows, c.depth),
            Panel(grid, op, b, op.n, at.batch, at.column, c.columns, c.depth),
        ]
        rows, columns = a_panel.own(grid.thread // SIDE), b_panel.own(grid.thread % SIDE)
        acc = [gpu.Registers(len(columns), type, 0) for _ in rows]
        grid.admit_next()
        grid.await_inputs()
        with staged(grid, panels, *tiles.k_range(grid)) as step:
            for k in range(c.depth):
                ys = b_panel.read(step, k, columns)
                add_products(acc, a_panel.read(step, k, rows), ys)
        if partials:
            op, at = partials.op, partials.origin(at, tiles.part(grid))
        for each, row in zip(acc, rows, strict=True):
            for value, column in zip(each, columns, strict=True):
                grid.evaluate.store_output(op, at.batch, at.row + row, at.column + column, value)
    if partials:
        partials.reduce()
    sum_bias(loops)
