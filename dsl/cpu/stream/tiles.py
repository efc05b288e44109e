"""Steps for the loop over tiles: peeling those at the borders, and prefetching the next."""

from collections.abc import Sequence

from tvm import ir, tirx

from tilewright.dsl.cpu.dims import Axis
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stage
from tilewright.dsl.expr import Expr, Stmt, analyzer_for, find, stride_of, substitute, variables
from tilewright.dsl.patterns.window import Margin


def peel_borders(
    p: Plan, stage: Stage, axis: Axis, conditions: Sequence[Expr], taps: Sequence[Axis], most: int
) -> None:
    """Give code of their own to the tiles in which a condition may fail at one of the `taps`.

        for tile: body(tile)    ->    body(0);  for tile in interior: body(tile);  body(last)

    `axis` runs within a tile, and the loop over tiles must cover the whole dimension. At each end,
    at `most` so many tiles are peeled. Every test that is then settled leaves the code.
    """
    assert axis.parent is not None
    analyzer = analyzer_for({axis.var: axis.extent, **{t.dim.index: t.extent for t in taps}})
    tests = [test for test in conditions if axis.dim.index in variables(test)]

    def is_clear(tile: int) -> bool:
        here = {axis.dim.index: axis.var + tile * axis.extent}
        return all(analyzer.can_prove(substitute(test, here)) for test in tests)

    count = axis.dim.bound // axis.parent.unit
    first, end = 0, count
    while first < min(end, most) and not is_clear(first):
        first += 1
    while end > max(first, count - most) and not is_clear(end - 1):
        end -= 1
    p.peel(stage, axis.parent, range(first, end))


def settled(test: Expr, axis: Axis) -> Expr:
    """The same test for padding, in a form that drops out of unrolled code wherever it must hold.

        if x + tap < width    ->    if pixel + tap < pixels or x + tap < width

    It takes the place of `peel_borders` along a dimension that varies. `axis` runs within a
    specialized tile, of which only the outermost pixels can be as near to a border as that.
    """
    dim, tile = axis.dim, axis.parent
    if not (dim.varies and tile and (margin := Margin.of(test, dim.index))):
        return test
    steps = axis.var * axis.unit
    if margin.stride < 0:
        steps = (dim.rest if dim.remainders(tile.unit) else tile.unit) - 1 - steps
    return tirx.Or(steps * abs(margin.stride) + margin.rest + margin.least(dim.length) >= 0, test)


def prefetch_next_tile(
    p: Plan, stage: Stage, tile: Axis, nodes: Sequence[Expr | Stmt], level: int
) -> None:
    """In a stage's innermost loop, prefetch what the next step of `tile` accesses at that position.

    That is each element that the expressions among `nodes` load or that the stores write, if the
    loop goes through it in order.
    """
    loads = find([n for n in nodes if not isinstance(n, tirx.BufferStore)], ir.TensorLoad)
    loads += [n.buffer[n.indices[0]] for n in nodes if isinstance(n, tirx.BufferStore)]
    row, inner = tile.dim.index, stage.axes[-1]
    streams = {
        load.source: substitute(load, {row: row + tile.unit})
        for load in loads
        if stride_of(load.indices[0], inner.dim.index) == 1 and row in variables(load)
    }
    p.prefetch(stage, inner, list(streams.values()), level=level)
