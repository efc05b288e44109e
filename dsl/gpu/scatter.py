"""Rows that are written where indices say, such as a cache's new tokens."""

from math import prod
from typing import TYPE_CHECKING

from tvm import tirx

from tilewright.dsl.expr import (
    Expr,
    Tensor,
    cast,
    compute,
    element,
    expect,
    inline,
    is_reduction,
    map_reads,
    read,
    shape_of,
)
from tilewright.dsl.expr.ragged import Scatter
from tilewright.dsl.expr.reductions import extents_of
from tilewright.dsl.gpu.builder import G
from tilewright.dsl.gpu.evaluate import Known
from tilewright.dsl.gpu.reductions import ThreadReduction, expanded
from tilewright.dsl.gpu.statements import bind, loop, when
from tilewright.dsl.patterns.contraction import Axes
from tilewright.dsl.patterns.scatter_sum import ScatterSum
from tilewright.problems.sizes import greatest, typical

if TYPE_CHECKING:
    from tilewright.dsl.gpu.loops import Loops

_THREADS_PER_PROCESSOR = 1024


def scatter(loops: "Loops[G]") -> None:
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


def scatter_sum(
    loops: "Loops[G]", tensor: Tensor, op: ScatterSum, threads: int, packing: bool
) -> None:
    """Clear the tensor, and add to it. A thread owns every n-th place of a line, and goes through
    the steps in order, so results repeat exactly."""
    position, value = expanded(loops, op.position), expanded(loops, op.value)
    place, zero = loops.reserve(tensor, packing), cast(0, str(tensor.dtype))
    loops.store_elements(
        compute(shape_of(tensor), lambda *_: zero, "zeros"), place, packing=packing
    )
    loops.places[tensor], lines, steps = place, Axes(op.other), Axes(op.over)
    room = loops.machine.threads * _THREADS_PER_PROCESSOR // typical(lines.size)
    parts = 1 << max(1, min(room, greatest(op.places))).bit_length() - 1
    with loops.launch(-(-parts * lines.size // threads), threads, packing=packing) as grid:
        evaluate = grid.evaluate
        number = bind(cast(grid.block, evaluate.index_type) * threads + grid.thread)
        part = bind(number // lines.size)
        line = {var: bind(i) for var, i in lines.at(number % lines.size).items()}
        with when(part < parts), loop(cast(0, evaluate.index_type), steps.size, unroll=4) as step:
            known = line | steps.at(step)
            where = known[op.axis] = bind(evaluate(position, known))
            with when(tirx.all(where % parts == part, where >= 0, where < op.places)):
                total = evaluate(read(tensor, *op.at) + value, known)
                evaluate.store(place, evaluate.offset(place, op.at, known), [total])


def _write_row(loops: "Loops[G]", grid: G, write: Scatter, known: Known) -> None:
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
