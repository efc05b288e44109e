"""The GEMM schedule on one run of K for each thread, for results that are too few to share out.

for each run of K and block of the results, shared among threads:  partial = a x b
for each result:  result = epilogue(its partial sums, added in order)
"""

from tilewright.dsl import lang
from tilewright.schedules.cpu.gemm import schedule as gemm
from tilewright.schedules.cpu.split_gemm.space import SplitGemmSpace


def plan(space: SplitGemmSpace, loops: lang.Loops, c: lang.Config) -> None:
    op = lang.Contraction.of(loops.declaration)
    runs, total = lang.rfactor(loops, op, c.splits, layout=list(op.output_axes))
    gemm.plan(space, loops, c, runs)

    outer = lang.Axes({**op.batch.extents, **op.m.extents})
    m, n = lang.Dim("m", outer.size).whole(), lang.Dim("n", op.n.size).whole()
    store = loops.memory.store(op.output, op.at, op.finish(total))
    at = outer.at(m.var) | op.n.at(n.var)
    result = loops.output("result", [m, n], lang.substitute(store, at))
    loops.plan().vectorize(result, n)
