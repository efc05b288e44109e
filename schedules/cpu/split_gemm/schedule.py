"""The GEMM schedule on one run of the depth for each thread, for results too few to share out."""

from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.patterns.contraction import Contraction
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.gemm import schedule as gemm
from tilewright.schedules.cpu.split_gemm.space import SplitGemmSpace
from tilewright.schedules.cpu.split_gemm.split import split_depth


def schedule(declaration: Declaration, space: SplitGemmSpace, c: Config) -> CpuProgram:
    memory = Memory(declaration.problem)
    runs, adding = split_depth(Contraction.of(declaration), memory, c.splits)
    return gemm.program(runs, memory, space, c, then=[adding])
