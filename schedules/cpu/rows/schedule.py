"""Row reductions: take a tile of rows through every stage while it is in the cache.

for each tile of rows, shared among threads:
    for each reduction:  statistic[row] = reduce(term[row, :])
    result[row, :] = f(src[row, :], statistics[row])

Rows that are too few or too long for that are `split`: each reduction is then a pass of its own,
in which all the threads take part. A row that a call may make too long for one sum is added up in
runs, whose results are added in float64.
"""

from collections.abc import Callable, Sequence

from tilewright.dsl import lang
from tilewright.problems.errors import UnsupportedError
from tilewright.schedules.space import Space
from tilewright.targets.limits import longest_sum

_Runs = dict[lang.Axis, tuple[lang.Axis, ...]]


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

    width = c.vectors * loops.target.lanes
    lanes = 1 if elements[-1] is row else min(width, elements[-1].extent)
    varies = any(dim.varies for dim in nest.reduced)
    runs = _runs(along, longest_sum(space.problem, lanes)) if varies else {}
    partials: dict[lang.Stage, lang.Stage] = {}
    costs: dict[lang.Stage, int] = {}
    made: dict[lang.Var, lang.Expr] = {}
    kept = {each.var for each in op.values}
    for each, value in zip(op.values, values, strict=True):
        name, value = each.var.name, lang.substitute(value, made)
        if each.reducer and runs:
            stage, partials[stage] = _in_runs(loops, name, elements, runs, value, each.reducer)
        elif each.reducer:
            stage = loops.reduction(name, elements, along, value, each.reducer)
        else:  # A statistic that is an output too is stored where it is computed.
            also = [s for s in saved if lang.variables(s) & kept == {each.var}]
            saved = [s for s in saved if s not in also]
            also = [lang.substitute(s, {each.var: value}) for s in also]
            stage = loops.stage(name, statistics if each.per_row else elements, value, also)
        made[each.var] = lang.cast(stage(), lang.type_of(value))
        costs[stage] = lang.operations_in(value)
    if saved:
        raise UnsupportedError("an output after the first must be a function of one statistic")
    axes = statistics if op.per_row else elements
    result = loops.output("result", axes, lang.substitute(store, made))
    costs[result] = lang.operations_in(store.value)

    p = loops.plan()
    for stage in reversed(list(costs)[:-1]):
        p.compute_at(stage, result, tile)
        if stage in partials:
            p.compute_at(partials[stage], stage, runs[along[-1]][0])
    p.parallelize(result, tiling.blocks.values(), c.threads)
    for stage in [*costs, *partials.values()]:
        if stage not in partials or elements[-1] is row:
            p.vectorize(stage, stage.axes[-1], width)
    if c.prefetch:  # Memory would stand idle while the costliest stage works from the cache.
        long = (s for s in costs if s in partials or set(along) <= set(s.axes))
        busiest = max(long, key=costs.__getitem__)
        streams = [*values, store]
        lang.prefetch_next_tile(p, partials.get(busiest, busiest), tile, streams, level=c.prefetch)


def _runs(along: Sequence[lang.Axis], most: int) -> _Runs:
    """For each axis, one over runs of at `most` so many terms and one within a run, if needed."""
    runs = {}
    for axis in reversed(along):
        step = min(axis.extent, most)
        runs[axis] = axis.dim.split(None, **{f"{axis.name}_run": step, axis.name: 1})
        most //= step
    return runs if any(run.extent > 1 for run, _ in runs.values()) else {}


def _in_runs(
    loops: lang.Loops,
    name: str,
    axes: Sequence[lang.Axis],
    runs: _Runs,
    term: lang.Expr,
    reducer: Callable[[lang.Expr, lang.Expr], lang.Expr],
) -> tuple[lang.Stage, lang.Stage]:
    """The stages of a reduction, and of each of its runs."""
    over, steps = zip(*(runs[axis] for axis in axes if axis in runs), strict=True)
    first = min(map(axes.index, runs))
    outer, beside = [*axes[:first], *over], [axis for axis in axes[first:] if axis not in runs]
    term = lang.substitute(term, {axis.var: axis.dim.index for axis in runs})
    partial = loops.reduction(f"{name}_run", [*outer, *steps, *beside], steps, term, reducer)
    wide = lang.cast(partial(), lang.type_of(term).replace("float32", "float64"))
    return loops.reduction(name, [*outer, *beside], over, wide, reducer), partial
