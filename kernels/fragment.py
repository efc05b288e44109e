"""An elementwise step of a composite kernel, declared on the spot and checked with the whole."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tilewright.dsl.expr import Tensor
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.problems.problem import Listed

Define = Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]]
"""From the inputs to the outputs, by name."""


@dataclass(frozen=True)
class ElementwiseOp(Listed):
    driver = "fragment"

    define: Define = field(compare=False)

    @property
    def identity(self) -> object:
        return self.arguments, self.results, declare(self).script()


def declare(problem: ElementwiseOp) -> Declaration:
    return Declaration(problem, problem.define(placeholders(problem)))
