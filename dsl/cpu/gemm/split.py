"""Splitting a sum among threads: each takes a run of the depth, and a last phase adds them up."""

import operator
from dataclasses import replace
from functools import reduce

from tvm import tirx

from tilewright.dsl.contraction import Axes, Contraction, Factor
from tilewright.dsl.cpu.dims import Dim
from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.nest import Nest
from tilewright.dsl.cpu.partials import Partials
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.declaration import value_type
from tilewright.dsl.expr import INDEX, Expr, cast, map_reads, simplify, substitute
from tilewright.dsl.matching import require


def split_depth(op: Contraction, memory: Memory, parts: int) -> tuple[Contraction, Plan]:
    """The contraction of every run, with the runs as one more batch axis, and the last phase.

    Scales that hold over the whole depth wait for that phase, so integers still add up exactly.
    """
    ((k, depth),) = op.depth.extents.items()
    part, length = tirx.Var("part", INDEX), depth // parts
    require(depth % parts == 0, f"the sum falls into {parts} equal runs")
    scales: list[Expr] = []

    def moved(value: Expr | None) -> Expr | None:
        if value is None:
            return None
        to_run = {k: part * length + k}
        return map_reads(value, lambda t, at: t(*(simplify(substitute(i, to_run)) for i in at)))

    def of_run(factor: Factor) -> Factor:
        waits = factor.scale is not None and not op.run_of(factor.scale)
        scales.extend([factor.scale] * waits)
        scale = None if waits else moved(factor.scale)
        return Factor(moved(factor.codes), factor.type, moved(factor.zero), scale)

    left, right = of_run(op.left), of_run(op.right)
    exact = all(factor.is_integer and factor.scale is None for factor in (left, right))
    partials = Partials(memory, (parts, *memory.specs[op.output].shape), op.total, exact)
    total = tirx.Var("total", value_type(partials.type))
    batch = Axes({**op.batch.extents, part: parts})
    depth_of_run = Axes({k: length})
    runs = replace(op, output=partials.name, at=[part, *op.at], batch=batch, depth=depth_of_run)

    value = reduce(operator.mul, scales, cast(partials.added(*op.at), str(op.total.ty.dtype)))
    outer = Axes({**op.batch.extents, **op.rows.extents})
    rows, columns = Dim("m", outer.size).whole(), Dim("n", op.columns.size).whole()
    store = memory.store(op.output, op.at, op.finish(value))
    nest = Nest(memory)
    at = outer.at(rows.var) | op.columns.at(columns.var)
    result = nest.output("result", [rows, columns], substitute(store, at))
    plan = Plan(nest)
    plan.vectorize(result, columns)
    return replace(runs, left=left, right=right, total=total, epilogue=total), plan
