"""The gradient of a layer's weights: the GEMM schedule, summing over samples and pixels.

copy the images that are not channels last
for each run of the pixels and block of the results, shared among threads:
    for each block of the run:
        gather a panel of windows;  total += diff_dst x panel
add up the runs in order;  add up the bias
"""

from tilewright.dsl import lang
from tilewright.dsl.cpu.stream.passes import Passes
from tilewright.dsl.cpu.stream.sweep import VectorConfig
from tilewright.schedules.cpu.gemm import schedule as gemm
from tilewright.schedules.cpu.gradient_passes.schedule import apart
from tilewright.schedules.cpu.weight_gradient.pixels import PixelSum
from tilewright.schedules.cpu.weight_gradient.space import WeightGradientSpace


def plan(space: WeightGradientSpace, loops: lang.Loops, c: lang.Config) -> None:
    memory, pace = loops.memory, VectorConfig(c.threads, loops.target.lanes, 4)
    weights, bias = apart(loops.declaration)
    sums = PixelSum(weights, memory, space.windows, c.splits, pace)
    then = [*sums.after, *(Passes(memory, pace).run(bias) if bias.outputs else [])]
    loops.add(*sums.before)
    gemm.plan(space.gemm(c), loops, c, sums.op)
    loops.add(*then)
