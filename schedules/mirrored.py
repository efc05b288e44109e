"""The program of a forward problem, under the names of the gradient that it computes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilewright.deploy.image import Image, Routine
from tilewright.dsl.program import Program
from tilewright.problems.problem import Problem
from tilewright.spaces.space import Config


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

    def compile(self, config: Config, prefix: str) -> Image:
        image = self.program.compile(config, prefix)
        run, pack = self._renamed(image.run), image.pack and self._renamed(image.pack)
        return replace(image, problem=self.problem, run=run, pack=pack)

    def _renamed(self, routine: Routine) -> Routine:
        return replace(routine, arguments=tuple(self.names.get(n, n) for n in routine.arguments))
