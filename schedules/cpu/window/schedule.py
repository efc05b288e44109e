"""Sliding window: keep the totals of a few neighbouring pixels in registers while taps go by.

for each tile of pixels by lanes, shared among threads:
    for each tap that meets the image:
        total[pixel, :] = reduce(total[pixel, :], term)
    result = epilogue(total)

With the last row of taps unrolled, pixels whose windows overlap share their loads.
"""

from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.cpu.stream.outputs import finishing
from tilewright.dsl.cpu.stream.sweep import VectorConfig
from tilewright.dsl.cpu.stream.window import Taps
from tilewright.dsl.expr.declaration import Declaration
from tilewright.runtime.config import Config
from tilewright.schedules.space import Space

MOST_UNROLLED_TAPS = 7


def schedule(declaration: Declaration, space: Space, c: Config) -> CpuProgram:
    memory, target = Memory(declaration.problem), space.machine.target
    pace = VectorConfig(c.threads, target.lanes, c.vectors)
    t = Taps(declaration, memory, pace, c.pixels)
    phases = [*t.before, plan(t, pace), *finishing(memory, pace)]
    return CpuProgram(target, memory, "vector", phases, t.packing)


def plan(t: Taps, pace: VectorConfig) -> Plan:
    p = Plan(t.nest)
    p.compute_at(t.total, t.result, t.loops.axes[-1])
    p.parallelize(t.result, t.loops.blocks.values(), pace.threads)
    p.keep_in_registers(t.total)
    p.unroll(t.total, *(tap for tap in t.taps[-1:] if tap.extent <= MOST_UNROLLED_TAPS))
    for stage in (t.total, t.result):
        p.unroll(stage, *t.pixel)
        p.vectorize(stage, t.lane, pace.width)
    t.skip_padded_taps(p)
    t.peel_borders(p)
    return p
