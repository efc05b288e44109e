"""The program of a forward problem, under the names of the gradient that it computes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright import kernels
from tilewright.dsl import lang
from tilewright.dsl.lang import Declaration, Expr, Program
from tilewright.kernels.conv import padded
from tilewright.problems.drivers.conv import Convolution
from tilewright.problems.gradient import Gradient
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.runtime.module import CompiledModule, Routine


def as_forward(gradient: Declaration, mirror: Problem) -> Declaration:
    """The mirror's declaration. The gradient of src is declared as that, and the gradient of
    weights must be the plain sum that the mirror computes in another order."""
    problem = gradient.problem
    if not isinstance(problem, Gradient):
        return gradient
    layer, inputs = problem.forward, lang.placeholders(problem)
    way = -1 if layer.driver == "deconv" else 1
    coarse, fine = (inputs["diff_dst"], inputs["src"])[::way]
    batch, _, *size = lang.shape(coarse)

    def product(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
        (o, i, *taps), (n, *position) = at[-len(layer.src.shape) :], k
        row, column = (o, i)[::way]
        if not isinstance(layer, Convolution):
            return coarse(n, row) * fine(n, column, *taps)
        steps = zip(position, layer.strides, taps, layer.dilations, strict=True)
        pixel = (x * stride + tap * dilation for x, stride, tap, dilation in steps)
        return coarse(n, row, *position) * padded(fine, layer.padding)(n, column, *pixel)

    finish = lang.around_sum(gradient, [batch, *size], product, "that of diff_dst x src")
    at, total = (
        lang.variables_for(problem.outputs["diff_wei"].shape),
        lang.variable("total", str(fine.dtype)),
    )
    lang.require(finish(list(at), total).same_as(total), "diff_wei is just a sum")
    return kernels.declare(mirror)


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
