"""Sparse matmul: an entry multiplies one row of a dense panel, which is a few vectors wide.

Sparse src gathers:                       Sparse wei scatters, with lanes along M:
for each panel of wei, and each row:      for each panel of rows:
    for each entry q of the row:              for each k, and each entry q of wei[k]:
        total += data[q] * wei[column[q]]         totals[column[q]] += data[q] * src[:, k]
    result = epilogue(total)                  result = epilogue(totals)
"""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.dsl import lang
from tilewright.dsl.lang import Assignment, Expr, Loops, SparseProduct, guarded, substitute
from tilewright.problems.tensor import Layout
from tilewright.schedules.cpu.sparse.space import SparseSpace
from tilewright.targets.sizes import ceil_div


def plan(space: SparseSpace, loops: Loops, c: lang.Config) -> None:
    op = SparseProduct.of(loops.declaration, space.sparse.matrix.shape[1])
    width = c.vectors * loops.target.lanes
    for starts in op.tables:
        at = lang.variables_for(lang.shape(starts))
        loops.memory.allocate(starts.name, lang.shape(starts), "int32")
        value = loops.memory.resolve(lang.element(starts, list(at)))
        loops.assign(Assignment(starts.name, list(at), value, at))
    if space.problem.constants:
        op = _with_packed_weights(loops, op, width)
    (_gather if space.gathers else _scatter)(loops, op, width)


def _with_packed_weights(loops: Loops, op: SparseProduct, width: int) -> SparseProduct:
    """Constant weights are decoded when they are bound, with each panel in one run of memory."""
    wei = lang.placeholders(loops.declaration.problem)["wei"]
    shape, at = lang.shape(wei), lang.variables_for(lang.shape(wei))
    layout = Layout.dense(shape, (1, 0), ((1, width),))
    panels = loops.memory.allocate("panels", shape, str(wei.dtype), lang.PACKED, layout)
    loops.assign(Assignment("panels", list(at), wei(*at), at), packing=True)
    term = lang.map_reads(op.term, lambda tensor, at: panels(*at) if tensor.name == "wei" else None)
    return replace(op, term=term)


def _gather(loops: Loops, op: SparseProduct, width: int) -> None:
    """A task is one row of one panel, and a thread's run of tasks stays in a panel."""
    ((i, rows), (j, columns)), ((q, most),) = op.at.items(), op.over.items()
    task, panel, count = map(lang.variable, ("task", "panel", "count"))
    n, entries = lang.Dim("n", width), lang.Dim("q", most)
    entries.limit(count, 1)
    (tile, v, lane), entry = n.split(tile=width, v=loops.target.lanes, lane=1), entries.whole()
    at = {j: panel * width + n.index, q: entries.index}
    inside = at[j] < columns if columns % width else None
    term = guarded(None if "panels" in loops.memory.specs else inside, substitute(op.term, at))

    values = {panel: task // rows, i: task % rows, count: op.length}
    with loops.repeat(task, rows * ceil_div(columns, width), values, threads=loops.threads):
        total = loops.reduction("total", [tile, entry, v, lane], [entry], term)
        store = loops.memory.store("dst", [i, at[j]], op.finish([i, at[j]], total()))
        result = loops.output("result", [tile, v, lane], store, inside)
        p = loops.plan()
        p.compute_at(total, result, tile)
        p.keep_in_registers(total)
        for stage in (total, result):
            p.unroll(stage, v)
            p.vectorize(stage, lane)


def _scatter(loops: Loops, op: SparseProduct, width: int) -> None:
    """A task is a panel of rows, whose totals for all the columns wait in a thread's scratch."""
    ((i, rows), (j, columns)), (k, q), memory = op.at.items(), op.over, loops.memory
    (entry_column, entry, src), type = op.scattered(), lang.type_of(op.term)
    totals = memory.allocate("totals", [columns, width], type, lang.PER_THREAD)
    factors = memory.allocate("factors", [width], lang.type_of(src), lang.PER_THREAD)
    panel, column, m = lang.variable("panel"), lang.variable("column"), lang.Dim("m", width)
    row = panel * width + m.index
    inside = row < rows if rows % width else None

    def store(name: str, at: Sequence[Expr], value: Expr, where: Expr | None = None) -> None:
        lane = m.whole()
        stage = loops.output("result", [lane], memory.store(name, at, value), where)
        loops.plan().vectorize(stage, lane)

    with loops.repeat(panel, ceil_div(rows, width), threads=loops.threads):
        with loops.repeat(j, columns):
            store("totals", [j, m.index], lang.constant(0, type))
        with loops.repeat(k, op.over[k]):
            store("factors", [m.index], guarded(inside, substitute(src, {i: row})))
            with loops.repeat(q, op.length, {column: entry_column}):
                at = [column, m.index]
                store("totals", at, totals(*at) + entry * factors(m.index))
        with loops.repeat(j, columns):
            store("dst", [row, j], op.finish([row, j], totals(j, m.index)), inside)
