"""Rows that are written where indices say: a table's entries, and a cache's new tokens."""

from collections.abc import Sequence
from math import prod

from tilewright.dsl.cpu.builder import Builder
from tilewright.dsl.cpu.dims import Dim
from tilewright.dsl.expr import (
    Expr,
    Tensor,
    Var,
    element,
    inline,
    is_reduction,
    let,
    map_reads,
    shape_of,
    substitute,
    term_in,
    variable,
)
from tilewright.dsl.expr.indices import variables_for
from tilewright.dsl.expr.ragged import Scatter
from tilewright.dsl.expr.reductions import extents_of, reducer_of
from tilewright.dsl.patterns.contraction import Axes


def store_table(loops: Builder, table: Tensor) -> None:
    rows = variables_for(shape_of(table))
    loops.memory.allocate(table.name, shape_of(table), str(table.dtype))
    scatter(loops, [Scatter(table.name, rows, {}, list(rows), table(*rows))], 1)


def scatter(loops: Builder, writes: Sequence[Scatter], threads: int) -> None:
    """One region for writes that have the same rows and condition."""
    rows, row = Axes(writes[0].rows), variable("row")
    names = {var: variable(var.name) for var in rows.extents}
    values = {names[var]: let(value, lambda same: same) for var, value in rows.at(row).items()}
    where = None
    if writes[0].where is not None:
        values[where := variable("has_place", "bool")] = substitute(writes[0].where, names)
    with loops.repeat(row, rows.size, values, where, threads):
        for write in writes:
            _write_row(loops, write, names)


def _write_row(loops: Builder, write: Scatter, names: dict[Var, Var]) -> None:
    one, x = Dim("one", 1).whole(), Dim("x", prod(write.columns.values())).whole()

    def reduced(tensor: Tensor, at: list[Expr]) -> Expr | None:
        is_stored = tensor.name in loops.memory.specs and tensor.name != write.name
        if is_stored or not is_reduction(tensor):
            return None
        whole = element(tensor, at)
        ((var, extent),) = extents_of(whole).items()
        k = Dim("k", extent).whole()
        term = substitute(inline(term_in(whole)), {var: k.var})
        return loops.reduction(f"{tensor.name}_of_row", [one, k], [k], term, reducer_of(whole))()

    value, *at = substitute([write.value, *write.at], names | dict.fromkeys(write.columns, x.var))
    loops.output("row", [one, x], loops.memory.store(write.name, at, map_reads(value, reduced)))
    stages, p = loops.in_order, loops.plan()
    for stage in stages:
        p.vectorize(stage, stage.axes[-1])
