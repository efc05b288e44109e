"""Softmax, layer normalization and operators like them, reading and writing each element once.

A team of threads loads a row into registers, takes each of the declaration's reductions over it in
turn, and computes the outputs from what it holds. If the rows' length is known only at run time,
there is a launch for each size of team, of which a call takes one. Longer rows go as in `general`.
"""

from math import prod

from tilewright.dsl import lang
from tilewright.dsl.lang import gpu
from tilewright.problems.sizes import Size, greatest
from tilewright.schedules.gpu.general.schedule import compute_all
from tilewright.schedules.gpu.rows.space import GpuRowsSpace
from tilewright.targets.sizes import ceil_div


def plan(space: GpuRowsSpace, loops: gpu.Loops, c: lang.Config) -> None:
    length = space.ranged.inputs["src"].shape[space.axis]
    dst, *_ = loops.declaration.outputs.values()
    axis = space.axis if lang.shape(dst)[space.axis] == length else None
    op = lang.Rows(loops.declaration, "reductions", axis)
    for lanes in loops.vector_widths(length, space.widest):
        shorter = 0
        for team, longest in space.teams(c, lanes):
            with loops.only_if(length - shorter), loops.only_if(longest + 1 - length):
                _hold(loops, op, space.axis, team, max(team, c.threads), lanes, longest // lanes)
            shorter = longest
    if greatest(length) > space.longest:
        with loops.only_if(length - space.longest):
            compute_all(loops, space.block_sizes()[-1], 2)


def _hold(
    loops: gpu.Loops, op: lang.Rows, axis: int, team: int, threads: int, lanes: int, most: int
) -> None:
    """Add a launch for rows of at `most` so many vectors."""
    dst, at, row = loops.place(op.output), op.at, lang.Axes(op.along)
    others, vectors = [d for d in dst.spec.order if d != axis], row.size // lanes
    along, sizes = next(iter(op.along), at[axis]), [dst.spec.shape[d] for d in others]
    inputs, (value, *terms) = op.shared_reads([op.result, *(each.value for each in op.values)])
    saved = dict(op.saved)
    if is_statistic := op.per_row and bool(op.along):
        saved[op.output] = [*at[:axis], lang.index(0), *at[axis + 1 :]], value
    if len(op.along) > 1:
        inputs, terms = [], lang.substitute(terms, row.at(along))

    with loops.launch(ceil_div(prod(sizes) * team, threads), threads, early=True) as grid:
        evaluate, member = grid.evaluate, grid.thread % team
        number = (
            lang.cast(grid.block, evaluate.index_type) * (grid.threads // team)
            + grid.thread // team
        )
        position = lang.unflatten(gpu.least(number, prod(sizes) - 1), sizes)
        known = {at[d]: gpu.bind(i) for d, i in zip(others, position, strict=True)}
        known |= {at[axis]: lang.index(0)} if is_statistic else {}
        grid.admit_next()
        grid.await_inputs()

        held = []  # For each of a thread's vectors: whether it exists, and its lanes.
        for first in range(0, most, team):
            is_whole = first + team <= most and not isinstance(vectors, Size)
            exists = None if is_whole else member + first < vectors
            start = known | {along: gpu.bind(gpu.least(member + first, vectors - 1) * lanes)}
            each = [start | {along: start[along] + lane} for lane in range(lanes)]
            for x in inputs:
                for lane, loaded in zip(each, evaluate.lanes(x, start, along, lanes), strict=True):
                    lane[x] = gpu.bind(evaluate(x, loaded))
            held.append((exists, each))

        for statistic, term in zip(op.values, terms, strict=True):
            assert statistic.reduction is not None
            totals = gpu.ThreadReduction(evaluate, statistic.reduction.combiner)
            for exists, each in held:
                is_held = term in each[0]
                more = each if is_held else evaluate.lanes(term, each[0] | known, along, lanes)
                for loaded, lane in zip(more, each, strict=True):
                    x = evaluate(term, loaded | lane)
                    totals.add([x if exists is None else gpu.select(exists, x, *totals.identities)])
            totals.all_reduce(team)
            known[statistic.var] = gpu.bind(totals.values[0])

        width = lanes if gpu.is_contiguous(dst.spec, at, along, lanes) else 1
        for exists, each in [] if is_statistic else held:
            more = evaluate.lanes(value, each[0] | known, along, lanes)
            with gpu.when(lang.all_of([exists, number < prod(sizes)])):
                values = [gpu.bind(evaluate(value, a | b)) for a, b in zip(more, each, strict=True)]
                for i in range(0, lanes, width):
                    offset = gpu.bind(evaluate.offset(dst, at, each[i]))
                    evaluate.store(dst, offset, values[i : i + width])
        with gpu.when(lang.all_of([member == 0 if team > 1 else None, number < prod(sizes)])):
            for name, (where, result) in saved.items():
                place = loops.place(name)
                offset = evaluate.offset(place, where, known)
                evaluate.store(place, offset, [evaluate(result, known)])
