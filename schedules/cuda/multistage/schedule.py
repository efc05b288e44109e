"""Contractions by `mma.sync`, which every GPU since Ampere has.

    for each tile, and each part of K, with a block:
        for each step along K:
            all threads start to copy A and B for a later step, with cp.async
            each warp, for each instruction's worth of K:  load fragments;  acc += a x b
        dst = epilogue(acc)

Threads gather 16 bytes at a time from wherever the declaration says. So even on Hopper this suits
what TMA and wgmma would first have to copy: narrow groups, first layers, and tf32 that is not
contiguous along K, as in the gradient of weights.
"""

from dataclasses import replace

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, cuda
from tilewright.schedules.cuda.multistage.space import FRAGMENT, MultistageSpace
from tilewright.schedules.gpu.columns.schedule import sum_bias


def plan(space: MultistageSpace, loops: cuda.Loops, c: lang.Config) -> None:
    p, (rows, columns) = space.product, space.tile(c)
    (op, gate), mma = loops.gated(grouped=bool(p.sizes)), loops.mma(p.a, p.b)
    op, k_tile = loops.hoist_scales(op, mma.sum_type), c.depth * 8 // p.a.bits
    if p.slides:
        op = loops.channels_last(op, space.merges_taps)
    if space.pairs_groups:
        op = _in_pairs(op)
    a = cuda.AsyncOperand(loops, op, "a", mma.a, rows, k_tile)
    columns, width = columns // p.sums, c.warp_columns // p.sums  # A gate has the other half.
    bs = [cuda.AsyncOperand(loops, x, "b", mma.b, columns, k_tile) for x in (op, gate) if x]
    offsets = [a.nbytes + i * b.nbytes for i, b in enumerate(bs)]
    scheduler = cuda.GroupedTileScheduler if p.sizes else cuda.TileScheduler
    tiles = scheduler(op, rows, columns, a.k_tiles, band=8, parts=c.split)
    partials = cuda.PartialSums(loops, op, c.split) if c.split > 1 or p.reorders else None
    fragments = range(0, c.warp_rows, FRAGMENT)

    def load(step: Expr, address: Expr) -> None:
        a.load(grid, address, (at.batch, at.row, step * k_tile), at.end)
        for b, offset in zip(bs, offsets, strict=True):
            b.load(grid, address + offset, (at.batch, at.column, step * k_tile))

    def multiply(address: Expr, k: int) -> None:
        xs = [mma.terms(a.tile(address).load_a(grid, top + row, k)) for row in fragments]
        for column in range(0, c.warp_columns, FRAGMENT):
            tile = bs[column // width].tile(address + offsets[column // width])
            y = mma.terms(tile.load_b(grid, left + column % width, k))
            for acc, x in zip(accs, xs, strict=True):
                mma.multiply_terms(acc, x, y, column)

    with loops.launch(tiles.blocks, space.threads(c), resident=space.resident(c)) as grid:
        pipeline = cuda.AsyncPipeline(grid, c.stages, sum(x.nbytes for x in (a, *bs)))
        stored = partials.op if partials else op
        epilogue = cuda.Epilogue(
            grid, stored, width, scatter=True, borrowed=pipeline[0], aligned=True
        )
        top = cuda.bind(grid.warp % c.down * c.warp_rows)
        left = cuda.bind(grid.warp // c.down * width)
        tiles.start(grid)
        with tiles.each(grid) as at:
            accs = [mma.accumulator(c.warp_columns) for _ in fragments]
            with pipeline.each(*tiles.k_range(grid), load) as (_, address):
                for k in range(k_tile // mma.k):
                    multiply(address, k)
            own = partials.origin(at, tiles.part(grid)) if partials else at
            for row, acc in zip(fragments, accs, strict=True):
                epilogue.store(acc, own.moved(top + row - grid.warp % 4 * FRAGMENT, left), gate)
    if partials:
        partials.reduce()
    sum_bias(loops)


def _in_pairs(op: lang.Contraction) -> lang.Contraction:
    """The gradient of weights for two groups at once, of which each keeps its own block."""
    ((group, groups),), (*taps, channel) = op.batch.extents.items(), op.n.extents.items()
    row, column = lang.variable("row_group"), lang.variable("column_group")
    return replace(
        op.moved({group: 2 * group + row}),
        batch=lang.Axes({group: groups // 2}),
        m=lang.Axes({row: 2, **op.m.extents}),
        n=lang.Axes(dict([*taps, (column, 2), channel])),
        b=op.b.moved({group: 2 * group + column}),
        where=lang.all_of([op.where, row.equal(column)]),
    )
