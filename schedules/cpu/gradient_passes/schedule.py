"""A gradient as passes over memory. diff_src comes last, as it may be written over diff_dst."""

from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.cpu.stream.passes import Passes
from tilewright.dsl.cpu.stream.sweep import VectorConfig
from tilewright.dsl.expr.declaration import Declaration
from tilewright.runtime.config import Config
from tilewright.schedules.space import Space


def schedule(declaration: Declaration, space: Space, c: Config) -> CpuProgram:
    memory, target = Memory(declaration.problem), space.machine.target
    passes = Passes(memory, VectorConfig(c.threads, target.lanes, c.vectors))
    first, others = apart(declaration)
    passes.run(others)
    return CpuProgram(target, memory, "vector", passes.run(first))


def apart(declaration: Declaration) -> tuple[Declaration, Declaration]:
    """The first output, and the others."""
    first, *others = declaration.outputs.items()
    return Declaration(declaration.problem, dict([first])), Declaration(
        declaration.problem, dict(others)
    )
