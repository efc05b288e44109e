"""Row reductions: take a tile of rows through every stage while it is in the cache.

for each tile of rows, shared among threads:
    for each reduction:  statistic[row] = reduce(term[row, :])
    result[row, :] = f(src[row, :], statistics[row])

Rows that are too few or too long for that are `split`: each reduction is then a pass of its own,
in which all the threads take part.
"""

from tilewright.dsl import lang
from tilewright.problems.errors import UnsupportedError
from tilewright.schedules.space import Space


def plan(space: Space, loops: lang.Loops, c: lang.Config, op: lang.Rows | None = None) -> None:
    """Another schedule may give the rows, `op`, of a part of its own declaration."""
    loops.vectors = c.vectors
    if c.rows == "split":
        loops.passes()
        return
    op = op or lang.Rows(loops.declaration, "costly" if c.rows == "keep" else "statistics")
    values = [each.value for each in op.values]
    store = loops.memory.store(op.output, op.at, op.result)
    saved = [loops.memory.store(name, *element) for name, element in op.saved.items()]
    nest = loops.loop_nest(values[0], [store, values, saved], op.rows, op.along)
    store, values, saved = nest.nodes

    across = nest.kept[-1]
    tiling = nest.tile(c.threads, {across: min(c.tile, across.bound)})
    tile = tiling.steps[across]
    row, along = tile.within("row"), [dim.whole() for dim in nest.reduced]
    # The lanes run across rows that lie side by side in memory, and otherwise along each row.
    elements = [*tiling.axes, *([*along, row] if across is nest.dims[-1] else [row, *along])]
    statistics = [*tiling.axes, row]

    costs: dict[lang.Stage, int] = {}
    made: dict[lang.Var, lang.Expr] = {}
    kept = {each.var for each in op.values}
    for each, value in zip(op.values, values, strict=True):
        name, value = each.var.name, lang.substitute(value, made)
        if each.reducer:
            stage = loops.reduction(name, elements, along, value, each.reducer)
        else:  # A statistic that is an output too is stored where it is computed.
            also = [s for s in saved if lang.variables(s) & kept == {each.var}]
            saved = [s for s in saved if s not in also]
            also = [lang.substitute(s, {each.var: value}) for s in also]
            stage = loops.stage(name, statistics if each.per_row else elements, value, also)
        made[each.var], costs[stage] = stage(), lang.operations_in(value)
    if saved:
        raise UnsupportedError("an output after the first must be a function of one statistic")
    axes = statistics if op.per_row else elements
    result = loops.output("result", axes, lang.substitute(store, made))
    costs[result] = lang.operations_in(store.value)

    p = loops.plan()
    for stage in reversed(list(costs)[:-1]):
        p.compute_at(stage, result, tile)
    p.parallelize(result, tiling.blocks.values(), c.threads)
    for stage in costs:
        p.vectorize(stage, stage.axes[-1], c.vectors * loops.target.lanes)
    if c.prefetch:  # Memory would stand idle while the costliest stage works from the cache.
        busiest = max((s for s in costs if set(along) <= set(s.axes)), key=costs.__getitem__)
        lang.prefetch_next_tile(p, busiest, tile, [*values, store], level=c.prefetch)
