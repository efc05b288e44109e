"""Splitting a sum among threads: each takes a run of the depth, and a last phase adds them up."""

import operator
from dataclasses import replace
from functools import reduce

from tvm import tirx

from tilewright.dsl.cpu.dims import Dim
from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.partials import Partials
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stages
from tilewright.dsl.expr import INDEX, Expr, cast, map_reads, simplify, substitute
from tilewright.dsl.expr.declaration import value_type
from tilewright.dsl.patterns.contraction import Axes, Contraction, Factor
from tilewright.dsl.patterns.matching import require


def split_depth(op: Contraction, memory: Memory, parts: int) -> tuple[Contraction, Plan]:
    """The contraction of every run, with the runs as one more batch axis, and the last phase.

    Scales that hold over the whole depth wait for that phase, so integers still add up exactly.
    """
    ((k, depth),) = op.k.extents.items()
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
        return Factor(moved(factor.quantized), factor.type, moved(factor.zero), scale)

    left, right = of_run(op.a), of_run(op.b)
    exact = all(factor.is_integer and factor.scale is None for factor in (left, right))
    partials = Partials(memory, (parts, *memory.specs[op.output].shape), op.total, exact)
    total = tirx.Var("total", value_type(partials.type))
    batch = Axes({**op.batch.extents, part: parts})
    depth_of_run = Axes({k: length})
    runs = replace(op, output=partials.name, at=[part, *op.at], batch=batch, k=depth_of_run)

    value = reduce(operator.mul, scales, cast(partials.added(*op.at), str(op.total.ty.dtype)))
    outer = Axes({**op.batch.extents, **op.m.extents})
    rows, columns = Dim("m", outer.size).whole(), Dim("n", op.n.size).whole()
    store = memory.store(op.output, op.at, op.finish(value))
    nest = Stages(memory)
    at = outer.at(rows.var) | op.n.at(columns.var)
    result = nest.output("result", [rows, columns], substitute(store, at))
    plan = Plan(nest)
    plan.vectorize(result, columns)
    return replace(runs, a=left, b=right, total=total, epilogue=total), plan
