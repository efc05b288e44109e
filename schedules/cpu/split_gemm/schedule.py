"""The GEMM schedule on one run of K for each thread, for results that are too few to share out.

for each run of K and block of the results, shared among threads:  partial = a x b
for each result, likewise:  result = epilogue(its partial sums, added in order)
"""

from tilewright.dsl import lang
from tilewright.schedules.cpu.gemm import schedule as gemm
from tilewright.schedules.cpu.split_gemm.space import SplitGemmSpace

LEAST_SHARE = 1 << 15
"""The partial sums that are worth giving to another thread to add up."""


def plan(space: SplitGemmSpace, loops: lang.Loops, c: lang.Config) -> None:
    op = lang.Contraction.of(loops.declaration)
    runs, total = lang.rfactor(loops, op, c.splits, layout=list(op.output_axes))
    gemm.plan(space.gemm(c), loops, c, runs)
    loops.share = max(loops.target.lanes, LEAST_SHARE // c.splits)
    loops.assign(lang.Assignment(op.output, op.at, op.finish(total), op.output_axes))
