"""The gradient of a row reduction: passes for scale and shift, then diff_src a tile at a time."""

from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.cpu.stream.passes import Passes
from tilewright.dsl.cpu.stream.rows import RowStages
from tilewright.dsl.cpu.stream.sweep import VectorConfig
from tilewright.dsl.expr.declaration import Declaration
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.gradient_passes.schedule import apart
from tilewright.schedules.cpu.rows.schedule import plan
from tilewright.schedules.space import Space


def schedule(declaration: Declaration, space: Space, c: Config) -> CpuProgram:
    memory, target = Memory(declaration.problem), space.machine.target
    pace = VectorConfig(c.threads, target.lanes, c.vectors)
    data, parameters = apart(declaration)
    before = Passes(memory, pace).run(parameters)
    rows = RowStages(data, memory, pace, c.tile, keep_rows=False)
    return CpuProgram(target, memory, "vector", [*before, plan(rows, pace, c)])
