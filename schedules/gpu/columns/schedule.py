"""Reductions down columns: those that keep the axis along which their terms lie side by side.

    for each strip of `width` vectors of columns, and each part of the rows, with a block:
        each thread combines every n-th row of one vector, and the block combines those
    for each strip again:  combine the parts, and compute the outputs that need no more

Reductions of the same shape share a pass. The order of the terms is fixed, so results repeat
exactly. Whatever else is declared is computed as by `general`.
"""

from collections.abc import Mapping, Sequence
from math import gcd, prod

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, Var, gpu
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.sizes import factor, greatest, typical
from tilewright.schedules.gpu.columns.space import ColumnsSpace
from tilewright.schedules.gpu.general.schedule import is_broadcast

Lanes = Sequence[Mapping[Expr, Expr]]

_LAST_WIDTH, _LAST_THREADS, _LAST_UNROLL = 8, 256, 8


def plan(space: ColumnsSpace, loops: gpu.Loops, c: lang.Config) -> None:
    _compute(loops, loops.declaration, space.lanes, c)


def sum_bias(loops: gpu.Loops) -> None:
    """Add the launches for the gradient of a layer's bias, if it is declared."""
    if "diff_bia" not in loops.declaration.outputs:
        return
    declaration = loops.declaration.only("diff_bia")
    try:
        space = ColumnsSpace(loops.problem.at(loops.problem.sample_point), loops.machine)
    except UnsupportedError:  # The channels are not innermost, or there are few terms.
        for tensor in filter(lang.is_reduction, declaration.tensors()):
            loops.store_reduction(tensor, loops.machine.target.backend.block_threads)
        loops.store_elements(declaration.outputs["diff_bia"], loops.place("diff_bia"))
    else:
        _compute(loops, declaration, space.lanes, space.default())


def _compute(loops: gpu.Loops, declaration: lang.Declaration, lanes: int, c: lang.Config) -> None:
    tensors, outputs = declaration.tensors(), dict(declaration.outputs)
    for tensor in tensors:
        if lang.is_reduction(tensor) and tensor not in loops.places:
            op = gpu.Columns.of(declaration, tensor, loops.places)
            steps = {gpu.first_step(loops.place, op.reductions[0].term, v): v for v in op.kept}
            if (column := steps.get(1)) is None:
                loops.store_reduction(tensor)
                continue
            first, second = op.rfactor(c.parts) if c.parts > 1 else (op, None)
            _reduce(loops, first, column, lanes, c.width, c.threads, c.parts, c.unroll)
            if second:
                combine_parts(loops, second, column)
            outputs = {name: each for name, each in outputs.items() if name not in op.outputs}
        elif not lang.is_reduction(tensor) and is_broadcast(tensor, tensors):
            loops.store_values(tensor)
    for name, tensor in outputs.items():
        loops.store_elements(tensor, loops.place(name), vectors=2)


def combine_parts(loops: gpu.Loops, op: gpu.Columns, column: Var) -> None:
    """There is little to read, so narrow strips spread it over many blocks."""
    lanes = (
        4 if typical(prod(op.kept.values())) >= 4 * _LAST_WIDTH * loops.machine.threads // 2 else 1
    )
    _reduce(loops, op, column, lanes, _LAST_WIDTH, _LAST_THREADS, 1, _LAST_UNROLL)


def store_totals(
    grid: gpu.Grid, op: gpu.Columns, column: Var, each: Lanes, totals: Sequence[Sequence[Expr]]
) -> None:
    """Write the `totals` of each lane, one for each reduction, and the outputs made of them."""
    evaluate, names = grid.evaluate, [one.total for one in op.reductions]
    each = [
        {**lane, **dict(zip(names, own, strict=True))}
        for lane, own in zip(each, totals, strict=True)
    ]
    each = evaluate.preload([value for _, value in op.outputs.values()], each, column)
    results = {one.tensor: (op.at, one.total) for one in op.reductions} | dict(op.outputs)
    for tensor, (at, value) in results.items():
        values = [gpu.bind(evaluate(value, lane)) for lane in each]
        evaluate.store_lanes(evaluate.place(tensor), at, each, column, values)


def _reduce(
    loops: gpu.Loops,
    op: gpu.Columns,
    column: Var,
    lanes: int,
    width: int,
    threads: int,
    parts: int,
    unroll: int,
) -> None:
    lanes, terms = gcd(lanes, factor(op.kept[column])), [one.term for one in op.reductions]
    others = {var: n for var, n in op.kept.items() if not var.same_as(column)}
    vectors = lang.Axes(others | {column: op.kept[column] // lanes})
    order = sorted(op.over, key=lambda var: -gpu.first_step(loops.place, terms[0], var))
    rows = lang.Axes({var: op.over[var] for var in order})
    strips, height = gpu.ceil_div(vectors.size, width), threads // width
    unroll = min(unroll, gpu.ceil_div(greatest(rows.size), parts * height))
    for one in op.reductions:
        loops.places[one.tensor] = loops.reserve(one.tensor)

    with loops.launch(strips * parts, threads, early=True) as grid:
        evaluate, block = grid.evaluate, lang.cast(grid.block, grid.evaluate.index_type)
        part, vector = gpu.bind(block // strips), block % strips * width + grid.thread % width
        known = {v: gpu.bind(i) for v, i in vectors.at(gpu.least(vector, vectors.size - 1)).items()}
        known |= {op.at[0]: part} if parts > 1 else {}
        each = [known | {column: known[column] * lanes + lane} for lane in range(lanes)]
        totals = [
            [gpu.ThreadReduction(evaluate, one.combiner) for one in op.reductions] for _ in each
        ]
        grid.admit_next()
        grid.await_inputs()
        each, step = evaluate.preload(terms, each, column), height * unroll

        with gpu.loop(part * step + grid.thread // width, rows.size, parts * step) as first:
            loaded: list[tuple[Expr, Lanes]] = []
            for row in (first + i * height for i in range(unroll)):  # All are in flight together.
                exists = row < rows.size if loaded and rows.size % step else None
                at = {var: gpu.bind(i) for var, i in rows.at(row).items()}
                moved = [lane | at for lane in each]
                loaded.append((exists, evaluate.preload(terms, moved, column, exists)))
            for exists, held in loaded:
                with gpu.when(exists):
                    for lane, own in zip(held, totals, strict=True):
                        for total, term in zip(own, terms, strict=True):
                            total.add([evaluate(term, lane)])

        gpu.ThreadReduction.down_columns([total for own in totals for total in own], width)
        with gpu.when(lang.all_of([grid.thread < width, vector < vectors.size])):
            store_totals(grid, op, column, each, [[t.values[0] for t in own] for own in totals])
