"""Dot products with the lanes along K, for results too narrow to fill a vector.

for each tile of rows x columns, shared among threads:
    for each vector of K:  acc[row, column] += a[row, :] * b[column, :]
    result = epilogue(the lanes of each acc, added up)
"""

from collections.abc import Mapping

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, cast, substitute, type_of
from tilewright.schedules.cpu.lengthwise.space import LengthwiseSpace
from tilewright.targets.sizes import ceil_div, round_up


def plan(space: LengthwiseSpace, loops: lang.Loops, c: lang.Config) -> None:
    op = loops.contraction(space.mma)
    pattern, lanes = op.pattern, op.mma.n
    a = _values(op, pattern.a, op.at)
    b = _packed_b(op) if pattern.problem.constants else _values(op, pattern.b, op.at)

    by_rows = op.m.bound >= op.n.bound  # Threads share the longer side.
    tall = round_up(ceil_div(op.m.bound, c.threads if by_rows else 1), c.rows)
    wide = round_up(ceil_div(op.n.bound, 1 if by_rows else c.threads), c.columns)
    mo, mt, mi = op.m.split("mt", mo=tall, mt=c.rows, mi=1)
    no, nt, ni = op.n.split("nt", no=wide, nt=c.columns, ni=1)
    (kt,), lane = op.k.split("kt", kt=lanes), lang.Dim("lane", lanes).whole()
    tile = [op.batch, mo, no, mt, nt]

    term = lang.guarded(kt.inside(lane.var), op.further(a * b, lane.var))
    acc = loops.reduction("acc", [*tile, kt, mi, ni, lane], [kt], term)
    total = loops.reduction("total", [*tile, mi, ni, lane], [lane], acc())
    value = cast(total(), type_of(pattern.total))
    for scale in (factor.scale for factor in (op.a, op.b) if factor.scale is not None):
        value *= cast(scale, type_of(value))
    store = substitute(loops.memory.store(pattern.output, pattern.at, pattern.finish(value)), op.at)
    result = loops.output("result", [*tile, *((ni, mi) if by_rows else (mi, ni))], store)

    p = loops.plan()
    p.compute_at(total, result, nt)
    p.compute_at(acc, result, nt)
    p.keep_in_registers(acc)
    p.parallelize(result, [op.batch, mo, no], c.threads)
    for stage in (acc, total):
        p.unroll(stage, mi, ni)
        p.vectorize(stage, lane, lanes)
    p.vectorize(result, result.axes[-1])


def _values(op: lang.TiledContraction, factor: lang.Factor, at: Mapping[lang.Var, Expr]) -> Expr:
    """A factor less its zero point, in the type of the sums."""
    return cast(substitute(factor.unscaled(), at), op.sum_type)


def _packed_b(op: lang.TiledContraction) -> Expr:
    """A constant B is decoded when it is bound, and laid out along K in whole vectors."""
    loops, sets, n, k = op.loops, op.weight_sets, op.n.whole(), op.k.whole()
    shape, at = [sets.extent, n.extent, round_up(k.extent, op.mma.n)], [op.n.index, op.k.index]
    packed = loops.memory.allocate("packed_b", shape, op.sum_type, lang.PACKED)
    value = _values(op, op.pattern.b, op.weights_by_set().at)
    pack = loops.output(
        "pack", [sets, n, k], loops.memory.store("packed_b", [sets.var, *at], value)
    )
    loops.plan(packing=True).vectorize(pack, k)
    return packed(op.weight_set(), *at)
