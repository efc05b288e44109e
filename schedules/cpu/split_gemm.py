"""The GEMM schedule on one run of the depth for each thread, for results too few to share out."""

from tilewright.dsl.contraction import Contraction
from tilewright.dsl.cpu.gemm.split import split_depth
from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.declaration import Declaration
from tilewright.schedules.cpu import gemm
from tilewright.spaces.cpu.split_gemm import SplitGemm
from tilewright.spaces.space import Config


def schedule(declaration: Declaration, space: SplitGemm, c: Config) -> CpuProgram:
    memory = Memory(declaration.problem)
    runs, adding = split_depth(Contraction.of(declaration), memory, c.splits)
    return gemm.program(runs, memory, space, c, then=[adding])
