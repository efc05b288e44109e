"""The GEMM schedule with M and N swapped: weights are broadcast, and lanes run along src's rows.

That fills vectors when there are few columns, and needs no transposes where src and dst are
column-major, as channels-first images are.
"""

from dataclasses import replace
from math import prod

from tilewright.dsl import lang
from tilewright.schedules.cpu.gemm import schedule as gemm
from tilewright.schedules.cpu.swapped.space import SwappedSpace


def plan(space: SwappedSpace, loops: lang.Loops, c: lang.Config) -> lang.Plan:
    op = lang.Contraction.of(loops.declaration)
    weights = _in_rows(loops, op) if op.problem.constants else op.b
    outer, rows = {}, dict(op.m.extents)
    while prod(rows.values()) > space.inner.shape.n:  # A vector stays within one matrix.
        first = next(iter(rows))
        outer[first] = rows.pop(first)
    batch = lang.Axes(outer | dict(op.batch.extents))
    op = replace(op, batch=batch, m=op.n, n=lang.Axes(rows), a=weights, b=op.a)
    return gemm.plan(space.inner, loops, c, op)


def _in_rows(loops: lang.Loops, op: lang.Contraction) -> lang.Factor:
    """Constant weights are copied when they are bound, to lie along K."""
    tensor, at = op.b.source()
    axes = {**op.batch.extents, **op.n.extents, **op.k.extents}
    own = {var: extent for var, extent in axes.items() if var in lang.variables(at)}
    type = loops.memory.specs[tensor.name].type
    packed = loops.memory.allocate("packed_a", list(own.values()), type, lang.PACKED)
    loops.assign(lang.Assignment(packed.name, list(own), op.b.quantized, own), packing=True)
    return replace(op.b, quantized=packed(*own))
