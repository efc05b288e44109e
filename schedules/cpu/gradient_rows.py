"""The gradient of a row reduction: passes for scale and shift, then diff_src a tile at a time."""

from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.cpu.stream.passes import Passes
from tilewright.dsl.cpu.stream.rows import Rows
from tilewright.dsl.cpu.stream.sweep import Pace
from tilewright.dsl.declaration import Declaration
from tilewright.schedules.cpu.gradient_passes import apart
from tilewright.schedules.cpu.rows import plan
from tilewright.spaces.space import Config, Space


def schedule(declaration: Declaration, space: Space, c: Config) -> CpuProgram:
    memory, target = Memory(declaration.problem), space.machine.target
    pace = Pace(c.threads, target.lanes, c.vectors)
    data, parameters = apart(declaration)
    before = Passes(memory, pace).run(parameters)
    rows = Rows(data, memory, pace, c.tile, keep_rows=False)
    return CpuProgram(target, memory, "vector", [*before, plan(rows, pace, c)])
