"""Row reductions: take a tile of rows through every stage while it is in the cache.

for each tile of rows, shared among threads:
    for each reduction:  statistic[row] = reduce(term[row, :])
    result[row, :] = f(src[row, :], statistics[row])

Rows that are too few or too long for that are `split`: each reduction is then a pass of its own,
in which all the threads take part.
"""

from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.cpu.stream.outputs import finishing
from tilewright.dsl.cpu.stream.rows import RowStages
from tilewright.dsl.cpu.stream.sweep import VectorConfig
from tilewright.dsl.expr.declaration import Declaration
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.elementwise import schedule as elementwise
from tilewright.schedules.space import Space


def schedule(declaration: Declaration, space: Space, c: Config) -> CpuProgram:
    if c.rows == "split":
        return elementwise.schedule(declaration, space, c)
    memory, target = Memory(declaration.problem), space.machine.target
    pace = VectorConfig(c.threads, target.lanes, c.vectors)
    rows = RowStages(declaration, memory, pace, c.tile, keep_rows=c.rows == "keep")
    return CpuProgram(target, memory, "vector", [plan(rows, pace, c), *finishing(memory, pace)])


def plan(r: RowStages, pace: VectorConfig, c: Config) -> Plan:
    p = Plan(r.nest)
    *producers, result = r.stages
    for stage in reversed(producers):
        p.compute_at(stage, result, r.tile)
    p.parallelize(result, r.loops.blocks.values(), c.threads)
    for stage in r.stages:
        p.vectorize(stage, stage.axes[-1], pace.width)
    if c.prefetch:  # Memory would stand idle while the costliest stage works from the cache.
        busiest = max((s for s in r.stages if set(r.along) <= set(s.axes)), key=r.costs.__getitem__)
        p.prefetch(busiest, busiest.axes[-1], r.next_tile(), level=c.prefetch)
    return p
