"""Convolution as one product: the GEMM schedule, with a row for every window of every image.

M    the pixels of dst, so that a tile runs across lines and images
K    the taps and channels that lie side by side in src; the other taps are loops around it

Windows without padding can be read where they lie. Others are copied a block at a time.
"""

from dataclasses import replace

from tilewright.dsl import lang
from tilewright.schedules.cpu.gemm import schedule as gemm
from tilewright.schedules.cpu.im2col.space import Im2colSpace


def plan(space: Im2colSpace, loops: lang.Loops, c: lang.Config) -> lang.Plan:
    op, k = lang.Contraction.of(loops.declaration), lang.variable("k")
    summed = list(op.k.extents.items())
    run = lang.Axes(dict(summed[axis] for axis in space.run))
    taps = {var: extent for var, extent in summed if var not in run.extents}
    op = replace(op.moved(run.at(k)), k=lang.Axes(taps | {k: run.size}))
    return gemm.plan(space, loops, c, op)
