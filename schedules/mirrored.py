"""The program of a forward problem, under the names of the gradient that it computes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilewright.dsl.lang import Program
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.runtime.module import CompiledModule, Routine


@dataclass(frozen=True)
class Mirrored:
    program: Program
    problem: Problem
    names: Mapping[str, str]

    def script(self) -> str:
        legend = ", ".join(f"{own} is {name}" for own, name in self.names.items())
        return f"# Here {legend}.\n{self.program.script()}"

    def assembly(self) -> str:
        return self.program.assembly()

    def compile(self, config: Config, prefix: str) -> CompiledModule:
        module = self.program.compile(config, prefix)
        run, pack = self._renamed(module.run), module.pack and self._renamed(module.pack)
        return replace(module, problem=self.problem, run=run, pack=pack)

    def _renamed(self, routine: Routine) -> Routine:
        return replace(routine, arguments=tuple(self.names.get(n, n) for n in routine.arguments))
