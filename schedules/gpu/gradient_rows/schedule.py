"""The gradients of softmax and layer normalization, reading and writing each element once.

for each of a team's rows:
    load it into registers, take each reduction along it, and store diff_src
    add its terms of the gradients of scale and shift to the thread's own columns
combine the teams of a block, and then, in a second launch, the blocks
"""

from collections.abc import Mapping

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, gpu
from tilewright.schedules.gpu.columns.schedule import combine_parts, store_totals
from tilewright.schedules.gpu.gradient_rows.space import GpuGradientRowsSpace


def plan(space: GpuGradientRowsSpace, loops: gpu.Loops, c: lang.Config) -> None:
    data, *parameters = loops.declaration.outputs
    op = lang.Rows(loops.declaration.only(data), "reductions", space.axis)
    dst, along, team, teams = loops.place(data), op.at[space.axis], c.team, c.threads // c.team
    rows = lang.Axes({op.at[d]: dst.spec.shape[d] for d in dst.spec.order if d != space.axis})
    blocks = space.blocks(c)
    passes = _down_columns(loops, op, parameters, blocks) if parameters else None
    columns, rest, terms = passes or (None, None, [])
    nodes = [op.result, *(statistic.value for statistic in op.values), *terms]

    with loops.launch(blocks, c.threads, resident=space.resident(c), early=True) as grid:
        evaluate, member = grid.evaluate, grid.thread % team
        grid.admit_next()
        grid.await_inputs()
        own, sums = [], []  # For each of a thread's vectors: whether it exists, and its lanes.
        for first in range(0, space.vectors, team):
            exists = member + first < space.vectors if first + team > space.vectors else None
            start = gpu.bind(gpu.least(member + first, space.vectors - 1) * space.lanes)
            each = [{along: start + lane} for lane in range(space.lanes)]
            own.append((exists, evaluate.preload(nodes, each, along)))
            combiners = [one.combiner for one in columns.reductions] if columns else []
            sums.append([[gpu.ThreadReduction(evaluate, x) for x in combiners] for _ in each])

        block = lang.cast(grid.block, evaluate.index_type)
        with gpu.loop(block * teams, rows.size, blocks * teams) as top:
            row = top + grid.thread // team
            is_row = row < rows.size if rows.size % teams else None
            known = {v: gpu.bind(i) for v, i in rows.at(gpu.least(row, rows.size - 1)).items()}
            (known,) = evaluate.preload(nodes, [known], along)
            held = [
                (exists, evaluate.preload(nodes, [lane | known for lane in each], along))
                for exists, each in own
            ]
            if space.prefetches(c):
                ahead = rows.at(gpu.bind(gpu.least(row + blocks * teams, rows.size - 1)))
                for _, each in own:
                    _prefetch(loops, grid, op, ahead | each[0])

            for statistic in op.values:
                assert statistic.reduction is not None
                total = gpu.ThreadReduction(evaluate, statistic.reduction.combiner)
                for exists, each in held:
                    with gpu.when(exists):
                        for lane in each:
                            total.add([evaluate(statistic.value, lane | known)])
                total.all_reduce(team)
                known[statistic.var] = gpu.bind(total.values[0])

            for (exists, each), vector in zip(held, sums, strict=True):
                with gpu.when(lang.all_of([exists, is_row])):
                    for lane, totals in zip(each, vector, strict=True):
                        for total, term in zip(totals, terms, strict=True):
                            total.add([evaluate(term, lane)])
                    values = [gpu.bind(evaluate(op.result, lane | known)) for lane in each]
                    evaluate.store_lanes(dst, op.at, each, along, values)
            if len(op.values) == 1 and team > grid.warp_size:
                grid.sync()  # The next row's reduction uses the same shared memory.

        if columns:
            every = [total for vector in sums for totals in vector for total in totals]
            gpu.ThreadReduction.down_columns(every, team)
            part, column = columns.at
            for (exists, each), vector in zip(own, sums, strict=True):
                with gpu.when(lang.all_of([exists, grid.thread < team])):
                    lanes = [{part: block, column: lane[along]} for lane in each]
                    results = [[total.values[0] for total in totals] for totals in vector]
                    store_totals(grid, columns, column, lanes, results)
    if rest:
        combine_parts(loops, rest, *rest.kept)


def _down_columns(
    loops: gpu.Loops, op: lang.Rows, names: list[str], parts: int
) -> tuple[gpu.Columns, gpu.Columns, list[Expr]]:
    """The two passes that compute some outputs, and their terms at an element of a row."""
    declared, (*rows, along) = loops.declaration.only(*names), op.at
    reductions = list(filter(lang.is_reduction, declared.tensors()))
    lang.require(reductions, f"{names[0]} is a reduction")
    columns = gpu.Columns.of(declared, reductions[0], loops.places)
    axes = {**columns.over, **columns.kept}
    fits = list(axes.values()) == [*(op.rows[var] for var in rows), op.along[along]]
    fits &= len(columns.kept) == 1 and list(columns.outputs) == names
    lang.require(fits, f"{' and '.join(names)} each need only their own column, over all rows")
    first, second = columns.rfactor(parts)
    for one in first.reductions:
        loops.places[one.tensor] = loops.reserve(one.tensor)
    moved = dict(zip(axes, op.at, strict=True))
    return first, second, [lang.substitute(one.term, moved) for one in columns.reductions]


def _prefetch(loops: gpu.Loops, grid: gpu.Grid, op: lang.Rows, known: Mapping[Expr, Expr]) -> None:
    """Ask L2 for one element of each input that has the shape of the output."""
    for name, spec in loops.problem.inputs.items():
        if spec.shape == loops.place(op.output).spec.shape:
            offset = grid.evaluate.offset(place := loops.place(name), op.at, known)
            grid.prefetch(grid.address(place, offset, f"uint{spec.type.bits}"))
