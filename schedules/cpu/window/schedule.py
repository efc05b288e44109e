"""Sliding window: accumulate a few neighbouring pixels in registers while the taps go by.

for each tile of pixels by lanes, shared among threads:
    for each tap that meets the image:
        total[pixel, :] = reduce(total[pixel, :], term)
    result = epilogue(total)

With the last row of taps unrolled, pixels whose windows overlap share their loads.
"""

from tilewright.dsl import lang
from tilewright.schedules.space import Space

MOST_UNROLLED_TAPS = 7
MOST_BORDER_TILES = 2
"""At each end of a dimension, so many tiles may get code of their own."""


def plan(space: Space, loops: lang.Loops, c: lang.Config) -> None:
    loops.vectors, width = c.vectors, c.vectors * loops.target.lanes
    op = lang.Window(loops.declaration, loops.precompute)
    term = loops.pack_weights(op)
    store = loops.memory.store(op.output, list(op.extents), op.result)
    nest = loops.loop_nest(store, [store, term, *op.conditions], op.extents, op.taps)
    store, term, *conditions = nest.nodes

    # Lanes run along dst's innermost dimension, and pixels along the next, if there is one.
    *outer, inner = nest.kept
    sizes = {dim: min(c.pixels, dim.bound) for dim in outer[-1:]}
    sizes[inner] = min(width, 1 << (inner.bound - 1).bit_length())
    tiling = nest.tile(c.threads, sizes)
    pixel = [tiling.steps[dim].within("pixel") for dim in outer[-1:]]
    lane = tiling.steps[inner].within("lane")
    taps = [dim.whole() for dim in nest.reduced]

    # A test for padding that is the same for a whole tile skips taps. The others mask terms.
    tiled = {dim.index for dim in sizes}
    masks = [test for test in conditions if not taps or lang.variables(test) & tiled]
    skips = [test for test in conditions if taps and not lang.variables(test) & tiled]
    for axis in pixel:
        masks = [lang.settled(test, axis) for test in masks]
    term = lang.guarded(lang.all_of(masks), term, op.identity)
    total = loops.reduction("total", [*tiling.axes, *taps, *pixel, lane], taps, term, op.reducer)
    store = lang.substitute(store, {op.total: total()})
    result = loops.output("result", [*tiling.axes, *pixel, lane], store)

    p = loops.plan()
    p.compute_at(total, result, tiling.axes[-1])
    p.parallelize(result, tiling.blocks.values(), c.threads)
    p.keep_in_registers(total)
    p.unroll(total, *(tap for tap in taps[-1:] if tap.extent <= MOST_UNROLLED_TAPS))
    for stage in (total, result):
        p.unroll(stage, *pixel)
        p.vectorize(stage, lane, width)
    for position, tap in enumerate(taps):
        later = {axis.dim.index for axis in taps[position + 1 :]}
        if settled := [test for test in skips if not lang.variables(test) & later]:
            p.skip_unless(total, tap, lang.all_of(settled))
    for axis in (*pixel, lane):
        if tiling.blocks[axis.dim].extent == 1 and not axis.dim.varies:
            lang.peel_borders(p, result, axis, masks, taps, MOST_BORDER_TILES)
