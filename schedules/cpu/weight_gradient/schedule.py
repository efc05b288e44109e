"""The gradient of a layer's weights: the GEMM schedule, summing over samples and pixels.

copy the images that are not channels last
for each run of the pixels and block of the results, shared among threads:
    for each block of the run:
        gather a panel of windows;  total += diff_dst x panel
add up the runs in order;  add up the bias
"""

from dataclasses import replace

from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.cpu.stream.passes import Passes
from tilewright.dsl.cpu.stream.sweep import VectorConfig
from tilewright.dsl.expr.declaration import Declaration
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.gemm import schedule as gemm
from tilewright.schedules.cpu.gradient_passes.schedule import apart
from tilewright.schedules.cpu.weight_gradient.pixels import PixelSum
from tilewright.schedules.cpu.weight_gradient.space import WeightGradientSpace


def schedule(declaration: Declaration, space: WeightGradientSpace, c: Config) -> CpuProgram:
    memory, pace = (
        Memory(declaration.problem),
        VectorConfig(c.threads, space.machine.target.lanes, 4),
    )
    weights, bias = apart(declaration)
    sums = PixelSum(weights, memory, space.windows, c.splits, pace)
    then = [*sums.after, *(Passes(memory, pace).run(bias) if bias.outputs else [])]
    program = gemm.program(sums.op, memory, space.gemm(c), c, then=then)
    return replace(program, run=[*sums.before, *program.run])
