"""What inner product and convolution share in training."""

from dataclasses import dataclass, replace
from typing import Self

from tilewright.problems.drivers.contraction import ContractionProblem
from tilewright.problems.options import Options
from tilewright.problems.primitive import DATA, WEIGHTS


@dataclass(frozen=True)
class Layer(ContractionProblem):
    """A contraction whose weights are learned. Each gradient is a problem of its own."""

    directions = (DATA, WEIGHTS)

    def saved(self, direction: str) -> tuple[str, ...]:
        return ("wei",) if direction == DATA else ("src",)

    def for_backward(self, options: Options, direction: str) -> Self:
        return replace(self, bias=None) if direction == DATA else self.in_place_weights()
