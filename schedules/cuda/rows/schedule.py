"""Softmax and layer normalization, reading and writing each element once.

A team of threads loads a row into registers, takes each of the declaration's reductions over it in
turn, and computes the outputs from what it holds. If the rows' length is known only at run time,
there is a launch for each size of team, of which a call takes one. Longer rows go as in `general`.
"""

from math import prod

from tilewright.dsl import lang
from tilewright.dsl.lang import cuda
from tilewright.problems.sizes import Size, greatest
from tilewright.schedules.cuda.general.schedule import compute_all
from tilewright.schedules.cuda.rows.space import CudaRowsSpace
from tilewright.targets.sizes import ceil_div

_LONG_ROW_THREADS = 512


def plan(space: CudaRowsSpace, loops: cuda.Loops, c: lang.Config) -> None:
    op = lang.Rows(loops.declaration, "reductions", space.axis)
    length = loops.place("dst").spec.shape[space.axis]
    for lanes in loops.vector_widths(length, space.widest):
        shorter = 0
        for team, longest in space.teams(c, lanes):
            with loops.only_if(length - shorter), loops.only_if(longest + 1 - length):
                _hold(loops, op, space.axis, team, max(team, c.threads), lanes, longest // lanes)
            shorter = longest
    if greatest(length) > space.longest:
        with loops.only_if(length - space.longest):
            compute_all(loops, _LONG_ROW_THREADS, 2)


def _hold(
    loops: cuda.Loops, op: lang.Rows, axis: int, team: int, threads: int, lanes: int, most: int
) -> None:
    """Add a launch for rows of at `most` so many vectors."""
    dst, at, along = loops.place("dst"), op.at, op.at[axis]
    others, vectors = [d for d in dst.spec.order if d != axis], dst.spec.shape[axis] // lanes
    src, (value, *terms) = op.shared_read("src", [op.result, *(each.value for each in op.values)])
    sizes = [dst.spec.shape[d] for d in others]

    with loops.launch(ceil_div(prod(sizes) * team, threads), threads, early=True) as grid:
        evaluate, member = grid.evaluate, grid.thread % team
        number = (
            lang.cast(grid.block, evaluate.index_type) * (grid.threads // team)
            + grid.thread // team
        )
        position = lang.unflatten(cuda.least(number, prod(sizes) - 1), sizes)
        known = {at[d]: cuda.bind(i) for d, i in zip(others, position, strict=True)}
        grid.admit_next()
        grid.await_inputs()

        held = []  # For each of a thread's vectors: whether it exists, and its lanes.
        for first in range(0, most, team):
            is_whole = first + team <= most and not isinstance(vectors, Size)
            exists = None if is_whole else member + first < vectors
            start = known | {along: cuda.bind(cuda.least(member + first, vectors - 1) * lanes)}
            each = evaluate.lanes(src, start, along, lanes)
            held.append((exists, [lane | {src: cuda.bind(evaluate(src, lane))} for lane in each]))

        for statistic, term in zip(op.values, terms, strict=True):
            assert statistic.reduction is not None
            totals = cuda.ThreadReduction(evaluate, statistic.reduction.combiner)
            for exists, each in held:
                for lane in each:
                    x = evaluate(term, lane | known)
                    totals.add(
                        [x if exists is None else cuda.select(exists, x, *totals.identities)]
                    )
            totals.all_reduce(team)
            known[statistic.var] = cuda.bind(totals.values[0])

        width = lanes if cuda.is_contiguous(dst.spec, at, along, lanes) else 1
        for exists, each in held:
            more = evaluate.lanes(value, each[0] | known, along, lanes)
            with cuda.when(lang.all_of([exists, number < prod(sizes)])):
                values = [
                    cuda.bind(evaluate(value, a | b)) for a, b in zip(more, each, strict=True)
                ]
                for i in range(0, lanes, width):
                    offset = cuda.bind(evaluate.offset(dst, at, each[i]))
                    evaluate.store(dst, offset, values[i : i + width])
        with cuda.when(lang.all_of([member == 0 if team > 1 else None, number < prod(sizes)])):
            for name, (where, saved) in op.saved.items():
                place = loops.place(name)
                offset = evaluate.offset(place, where, known)
                evaluate.store(place, offset, [evaluate(saved, known)])
