"""Dot products with the lanes along the sum, for results too narrow to fill a vector.

for each tile of rows x columns, shared among threads:
    for each vector of the depth:  part[row, column] += src[row, :] * wei[column, :]
    result = epilogue(the lanes of each part, added up)
"""

from collections.abc import Mapping

from tvm import tirx

from tilewright.dsl.cpu.contraction.iteration import IterationSpace
from tilewright.dsl.cpu.dims import Dim
from tilewright.dsl.cpu.intrinsics.words import code_type
from tilewright.dsl.cpu.loops import Loops
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stages
from tilewright.dsl.expr import Expr, Var, cast, guarded, substitute, type_of
from tilewright.problems.places import PACKED
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.lengthwise.space import LengthwiseSpace
from tilewright.targets.sizes import ceil_div, round_up


def plan(space: LengthwiseSpace, loops: Loops, c: Config) -> None:
    declaration, frame = loops.declaration, loops.contraction(space.dot)
    op = frame.pattern
    left, right = (_value(frame, f.unscaled(), frame.at) for f in (op.a, op.b))
    pack: list[Plan] = []
    if declaration.problem.constants:
        right, pack = _packed(frame)
    loops.add(*pack, packing=True)
    loops.add(_plan(frame, left * right, c))


def _value(frame: IterationSpace, value: Expr, at: Mapping[Var, Expr]) -> Expr:
    return cast(substitute(value, at), code_type(frame.mma.accumulator))


def _packed(frame: IterationSpace) -> tuple[Expr, list[Plan]]:
    """Constant weights as [set][column][depth] values, and the phase that writes them."""
    sets, columns, depth = frame.weight_sets, frame.n.whole(), frame.k.whole()
    value = _value(frame, frame.pattern.b.unscaled(), frame.weights_by_set().at)
    shape = [sets.extent, columns.extent, round_up(depth.extent, frame.mma.n)]
    held, at = (
        frame.memory.reserve("columns", shape, type_of(value), PACKED),
        [frame.n.index, frame.k.index],
    )
    nest = Stages(frame.memory)
    store = nest.output(
        "pack", [sets, columns, depth], tirx.BufferStore(held, value, [sets.var, *at])
    )
    plan = Plan(nest)
    plan.vectorize(store, depth)
    return tirx.BufferLoad(held, [frame.weight_set(), *at]), [plan]


def _plan(frame: IterationSpace, product: Expr, c: Config) -> Plan:
    op, nest, lane = frame.pattern, Stages(frame.memory), Dim("lane", frame.mma.n).whole()
    by_rows = frame.m.bound >= frame.n.bound
    tall = round_up(ceil_div(frame.m.bound, c.threads if by_rows else 1), c.rows)
    wide = round_up(ceil_div(frame.n.bound, 1 if by_rows else c.threads), c.columns)
    mo, mt, r = frame.m.split("mt", mo=tall, mt=c.rows, r=1)
    no, nt, n = frame.n.split("nt", no=wide, nt=c.columns, c=1)
    (s,) = frame.k.split("s", s=frame.mma.n)
    tile, term = (
        [frame.batch, mo, no, mt, nt],
        guarded(s.inside(lane.var), frame.further(product, lane.var)),
    )
    part = nest.reduction("part", [*tile, s, r, n, lane], [s], term)
    total = nest.reduction("total", [*tile, r, n, lane], [lane], part())
    value = cast(total(), type_of(op.total))
    for scale in (f.scale for f in (frame.a, frame.b) if f.scale is not None):
        value *= cast(scale, type_of(value))
    store = substitute(frame.memory.store(op.output, op.at, op.finish(value)), frame.at)
    result = nest.output("result", [*tile, *((n, r) if by_rows else (r, n))], store)

    p = Plan(nest)
    p.compute_at(total, result, nt)
    p.compute_at(part, result, nt)
    p.keep_in_registers(part)
    p.parallelize(result, [frame.batch, mo, no], c.threads)
    for stage in (part, total):
        p.unroll(stage, r, n)
        p.vectorize(stage, lane, frame.mma.n)
    p.vectorize(result, result.axes[-1])
    return p
