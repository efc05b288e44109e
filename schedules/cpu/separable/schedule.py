"""The dw post-op: a pointwise convolution into scratch memory, then a depthwise one out of it."""

from collections.abc import Mapping

from tilewright.dsl.cpu.memory import Buffer, Memory
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.patterns.contraction import Contraction
from tilewright.kernels.conv import Pair
from tilewright.problems.drivers.conv import BETWEEN
from tilewright.problems.places import SHARED
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.depthwise import schedule as depthwise
from tilewright.schedules.cpu.gemm import schedule as gemm
from tilewright.schedules.cpu.separable.space import SeparableSpace


class _Renamed(Memory):
    """A part of a kernel, which has its own names for some of the kernel's arguments."""

    def __init__(self, problem: Problem, whole: Memory, names: Mapping[str, str]) -> None:
        super().__init__(problem)
        self.places, self.used = whole.places, whole.used
        self._whole, self._names = whole, names

    def argument(self, name: str) -> Buffer:
        return self._whole.argument(self._names[name])


def schedule(declaration: Pair, space: SeparableSpace, c: Config) -> CpuProgram:
    memory, parts = Memory(declaration.problem), space.conv.parts()
    memory.keep(BETWEEN, parts[0].problem.dst, SHARED)
    memories = [_Renamed(part.problem, memory, part.names) for part in parts]
    ops = [Contraction.of(each) for each in declaration.parts]
    first = gemm.program(ops[0], memories[0], space.first, space.part(c, space.first))
    second = depthwise.program(ops[1], memories[1], space.second, space.part(c, space.second))
    run, pack = [*first.run, *second.run], [*first.pack, *second.pack]
    return CpuProgram(space.machine.target, memory, first.instructions, run, pack)
