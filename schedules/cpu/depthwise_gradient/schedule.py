"""The gradient of depthwise weights: keep a row of taps in registers while lines stream by.

copy the images that are not channels last
for each run of lines and block of channels, shared among threads:
    for each band of lines, tile of channels and row of the window:
        for each pixel of the band, and each tap:  part[tap] += diff_dst * src
        total += part
add up the runs in order;  add up the bias
"""

from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.cpu.stream.passes import Passes
from tilewright.dsl.cpu.stream.sweep import VectorConfig
from tilewright.dsl.expr.declaration import Declaration
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.depthwise_gradient.space import DepthwiseGradientSpace
from tilewright.schedules.cpu.depthwise_gradient.tap_sums import TapSums
from tilewright.schedules.cpu.gradient_passes.schedule import apart


def schedule(declaration: Declaration, space: DepthwiseGradientSpace, c: Config) -> CpuProgram:
    memory, (weights, bias) = Memory(declaration.problem), apart(declaration)
    sums = TapSums(weights, memory, space, c)
    phases = [*sums.before, plan(sums, c), *sums.added_up()]
    if bias.outputs:
        phases += Passes(memory, VectorConfig(c.threads, space.lanes, 4)).run(bias)
    return CpuProgram(space.machine.target, memory, "vector", phases)


def plan(t: TapSums, c: Config) -> Plan:
    p = Plan(t.nest)
    p.compute_at(t.total, t.result, t.co)
    p.compute_at(t.part, t.total, t.kt)
    p.compute_at(t.pixel, t.part, t.x)
    p.parallelize(t.result, [t.run, t.co], c.threads)
    p.keep_in_registers(t.pixel, t.part)
    for axis, exists in ((t.line, t.line_exists), (t.tap, t.tap_exists)):
        if exists is not None:
            p.skip_unless(t.part, axis, exists)
    p.unroll(t.part, t.tap)
    p.unroll(t.total, t.tap)
    for stage in t.nest.stages:
        p.unroll(stage, t.v)
        p.vectorize(stage, t.lane, t.lane.extent)
    return p
