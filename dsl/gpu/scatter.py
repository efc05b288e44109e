"""Rows that are written where indices say, such as a cache's new tokens."""

from math import prod

from tvm import tirx

from tilewright.dsl.expr import Expr, Tensor, cast, element, expect, inline, is_reduction, map_reads
from tilewright.dsl.expr.ragged import Scatter
from tilewright.dsl.expr.reductions import extents_of
from tilewright.dsl.gpu.builder import G
from tilewright.dsl.gpu.evaluate import Known
from tilewright.dsl.gpu.loops import Loops
from tilewright.dsl.gpu.reductions import ThreadReduction
from tilewright.dsl.gpu.statements import bind, loop, when
from tilewright.dsl.patterns.contraction import Axes


def scatter(loops: Loops[G]) -> None:
    """One launch, with a block for each row and a warp for each write."""
    writes, warp = loops.declaration.scatters, loops.grid_type.warp_size
    if not writes:
        return
    for table in loops.declaration.tensors():
        if is_reduction(table) and table.dtype == "int32":
            loops.store_reduction(table)
    rows = Axes(writes[0].rows)
    with loops.launch(rows.size, warp * len(writes)) as grid:
        at = rows.at(cast(grid.block, grid.evaluate.index_type))
        known: Known = {var: bind(value) for var, value in at.items()}
        for turn, write in enumerate(writes):
            with when(grid.warp == turn):
                _write_row(loops, grid, write, known)


def _write_row(loops: Loops[G], grid: G, write: Scatter, known: Known) -> None:
    evaluate, warp, place = grid.evaluate, grid.warp_size, loops.place(write.name)

    def reduced(tensor: Tensor, at: list[Expr]) -> Expr | None:
        if tensor in loops.places or not is_reduction(tensor):
            return None
        whole = expect(element(tensor, at), tirx.Reduce)
        ((var, extent),) = extents_of(whole).items()
        total = ThreadReduction(evaluate, whole.combiner)
        with loop(grid.lane, extent, warp, unroll=4) as k:
            total.add([evaluate(inline(whole.source[0]), {**known, var: k})])
        total.all_reduce(warp)
        return bind(total.values[0])

    value = map_reads(write.value, reduced)
    with (
        when(None if write.where is None else evaluate(write.where, known)),
        loop(grid.lane, prod(write.columns.values()), warp, unroll=4) as x,
    ):
        own = {**known, **dict.fromkeys(write.columns, x)}
        evaluate.store(place, evaluate.offset(place, write.at, own), [evaluate(value, own)])
