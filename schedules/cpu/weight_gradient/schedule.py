"""The gradient of a layer's weights: the GEMM schedule, summing over samples and pixels.

copy the images that are not channels last
for each run of the pixels and block of the results, shared among threads:
    for each block of the run:
        gather a panel of windows;  total += diff_dst x panel
add up the runs in order;  add up the bias

Windows of few channels may be the rows instead, and diff_dst the panel, which pads less.
"""

from dataclasses import replace
from math import prod

from tilewright.dsl import lang
from tilewright.schedules.cpu.gemm import schedule as gemm
from tilewright.schedules.cpu.weight_gradient import copies
from tilewright.schedules.cpu.weight_gradient.pixels import as_product
from tilewright.schedules.cpu.weight_gradient.space import WeightGradientSpace

LEAST_SHARE = 2048
"""The partial sums that are worth giving to a thread to add up."""


def plan(space: WeightGradientSpace, loops: lang.Loops, c: lang.Config) -> None:
    weights, *bias = loops.declaration.outputs
    op = copies.windows_as_b(lang.Contraction.of(loops.declaration.only(weights)), space.windows)
    loops.vectors = 4
    if space.windows.merged:
        op = replace(op, a=copies.channels_last(loops, op.a), b=copies.padded(loops, op))
    elif len(op.k.extents) > 1:
        op = replace(op, a=copies.channels_last(loops, op.a), b=copies.channels_last(loops, op.b))
    op = as_product(op, loops.memory, space.windows)
    op = runs = op.transposed() if space.swapped else op
    if c.splits > 1:
        runs, total = lang.rfactor(loops, op, c.splits, layout=list(op.extents), outermost=True)
    loops.passes(bias, last=True)

    gemm.plan(space.gemm(c), loops, c, runs)
    if c.splits > 1:
        threads = c.splits * prod(op.extents.values()) // LEAST_SHARE
        _store(loops, op, total, max(1, min(c.threads, threads)))


def _store(loops: lang.Loops, op: lang.Contraction, total: lang.Expr, threads: int) -> None:
    """Store every result, given its sum."""
    outer = lang.Axes({**op.batch.extents, **op.m.extents})
    m, (n,) = lang.Dim("m", outer.size).whole(), lang.Dim("n", op.n.size).split("n", n=8)
    lane, at = n.lanes(), outer.at(m.var) | op.n.at(n.dim.index)
    store = lang.substitute(loops.memory.store(op.output, op.at, op.finish(total)), at)
    exists = lang.all_of([lane.inside(), op.moved(at).where])
    result = loops.output("result", [m, n, lane], store, exists)

    p = loops.plan()
    p.parallelize(result, [m], threads)
    p.vectorize(result, lane, lane.extent)
