"""The GEMM schedule on one run of the depth for each thread, for results too few to share out."""

from tilewright.dsl import lang
from tilewright.schedules.cpu.gemm import schedule as gemm
from tilewright.schedules.cpu.split_gemm.space import SplitGemmSpace
from tilewright.schedules.cpu.split_gemm.split import split_depth


def plan(space: SplitGemmSpace, loops: lang.Loops, c: lang.Config) -> None:
    runs, adding = split_depth(lang.Contraction.of(loops.declaration), loops.memory, c.splits)
    gemm.plan(space, loops, c, runs)
    loops.add(adding)
