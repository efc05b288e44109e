"""Elementwise: walk dst in the order of its memory, a few vectors at a time.

Small tensors that many elements read become tables first. An operand that lies the other way is
transposed in registers, a square at a time.
"""

from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.cpu.stream.passes import Passes
from tilewright.dsl.cpu.stream.sweep import VectorConfig
from tilewright.dsl.expr.declaration import Declaration
from tilewright.runtime.config import Config
from tilewright.schedules.space import Space


def schedule(declaration: Declaration, space: Space, c: Config) -> CpuProgram:
    memory, target = Memory(declaration.problem), space.machine.target
    plans = Passes(memory, VectorConfig(c.threads, target.lanes, c.vectors)).run(declaration)
    return CpuProgram(target, memory, "vector" if plans else "none", plans)
