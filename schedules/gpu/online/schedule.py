"""Attention in one pass over the keys, without matrix units. No scores reach device memory.

for each tile of 64 queries and of `columns` results, with a block of 16 x 16 threads:
    for each step of 64 keys:
        scores = q x keys, as in `tiled`;  p = online softmax(scores), into shared memory
        acc = acc * rescale + p x values
    dst = epilogue(acc / row sum)
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, gpu
from tilewright.schedules.gpu.online.softmax import Logits, Softmax
from tilewright.schedules.gpu.online.space import TILE, OnlineSpace
from tilewright.schedules.gpu.tiled.panel import RUN, SIDE, THREADS, Panel, add_products, staged

_PITCH = 4 * (TILE + RUN)
_VALUE_DEPTH = 4


def plan(space: OnlineSpace, loops: gpu.Loops, c: lang.Config) -> None:
    heads = loops.attention(space.packed)
    scores, output = heads.scores, heads.output
    (key,) = output.k.extents
    value = lang.guarded(None if heads.length is None else key < heads.length, output.b.value())
    tiles = gpu.TileScheduler(output, TILE, c.columns, 1)

    with loops.launch(tiles.blocks, THREADS) as grid, tiles.each(grid) as at:
        down, across = gpu.bind(grid.thread // SIDE), gpu.bind(grid.thread % SIDE)
        q = Panel(grid, scores, scores.a.value(), scores.m, at.batch, at.row, TILE, c.depth)
        v = Panel(grid, output, value, output.n, at.batch, at.column, c.columns, _VALUE_DEPTH)
        rows, columns, exchange = q.own(down), v.own(across), grid.shared(TILE * _PITCH)
        acc = [gpu.Registers(len(columns), fill=0) for _ in rows]
        logits, softmaxes = Logits(grid, heads, at.batch), [Softmax(grid) for _ in rows]

        def line(number: Expr) -> Expr:
            """Where one value for each of this thread's rows lies."""
            return exchange + number * _PITCH + 4 * RUN * down

        def across_rows(combine: Callable[[Expr, Expr], Expr], own: Sequence[Expr]) -> list[Expr]:
            """Combine the values of the threads that share each row."""
            grid.sync()
            grid.store("shared", line(across), own)
            grid.sync()
            parts = [grid.load("shared", line(i), RUN, "float32") for i in range(SIDE)]
            return [gpu.bind(reduce(combine, each)) for each in zip(*parts, strict=True)]

        with gpu.loop(0, logits.steps(at.row, TILE, TILE)) as step:
            first = gpu.bind(step * TILE)
            k = Panel(grid, scores, scores.b.value(), scores.n, at.batch, first, TILE, c.depth)
            keys, sums = k.own(across), [gpu.Registers(RUN, fill=0) for _ in rows]
            with staged(grid, [q, k], 0, gpu.ceil_div(scores.k.size, c.depth)) as part:
                for d in range(c.depth):
                    add_products(sums, q.read(part, d, rows), k.read(part, d, keys))

            tile = [
                [logits.of(x, at.row + row, first + j) for x, j in zip(own, keys, strict=True)]
                for own, row in zip(sums, rows, strict=True)
            ]
            maxima = across_rows(gpu.greatest, [reduce(gpu.greatest, each) for each in tile])
            for i, softmax in enumerate(softmaxes):
                tile[i], rescale = softmax.absorb(tile[i], maxima[i])
                for j in range(len(columns)):
                    acc[i][j] *= rescale
            grid.sync()
            for j, powers in zip(keys, zip(*tile, strict=True), strict=True):
                pairs = zip(powers, rows, strict=True)
                kept = [logits.kept(p, at.row + row, first + j) for p, row in pairs]
                grid.store("shared", line(j), kept)

            start = gpu.bind(first // _VALUE_DEPTH)
            with staged(grid, [v], start, start + TILE // _VALUE_DEPTH) as part:
                for j in range(_VALUE_DEPTH):
                    p = grid.load("shared", line((part - start) * _VALUE_DEPTH + j), RUN, "float32")
                    add_products(acc, list(p), v.read(part, j, columns))

        totals = across_rows(add, [softmax.total[0] for softmax in softmaxes])
        for own, row, softmax, total in zip(acc, rows, softmaxes, totals, strict=True):
            share = softmax.share(total)
            for x, j in zip(own, columns, strict=True):
                grid.evaluate.store_output(output, at.batch, at.row + row, at.column + j, x * share)
