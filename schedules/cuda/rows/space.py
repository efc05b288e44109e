"""The knobs of the schedule that keeps a row in registers."""

from collections.abc import Iterable
from math import gcd
from typing import Any

from tilewright.problems.errors import UnsupportedError
from tilewright.runtime.config import Config, Value
from tilewright.schedules.space import Space, knob
from tilewright.targets.cuda.hardware import require_storable
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div

_TEAMS = tuple(1 << bit for bit in range(11))
_MOST_VALUES = 32  # that a thread holds: the largest team leaves it 64 registers
_VECTOR_BITS = 128


class CudaRowsSpace(Space):
    """A `team` of threads takes a row along `axis`, in vectors of `lanes`."""

    name = "rows"
    drivers = ("softmax", "lnorm")
    version = 1

    def __init__(self, problem: Any, machine: Machine) -> None:
        super().__init__(problem, machine)
        require_storable(problem, machine)
        src = problem.src
        self.axis = problem.axis if problem.driver == "softmax" else len(src.shape) - 1
        length = src.shape[self.axis]
        if src.layout.strides[self.axis] != 1 or src.layout.blocks or problem.dst.layout.blocks:
            raise UnsupportedError("the rows are not contiguous")
        if not src.span or length > _TEAMS[-1] * _MOST_VALUES:
            raise UnsupportedError(f"rows must have 1 to {_TEAMS[-1] * _MOST_VALUES} elements")
        self.lanes = gcd(length, _VECTOR_BITS // max(8, src.type.bits))
        self.vectors = length // self.lanes

    @knob
    def team(self, config: Config) -> Iterable[Value]:
        """The threads that share one row and hold it in their registers. Up to 32 reduce by
        shuffles alone, and more go through shared memory."""
        fitting = [n for n in _TEAMS if ceil_div(self.vectors, n) * self.lanes <= _MOST_VALUES]
        return [n for n in fitting if n < 2 * self.vectors]

    @knob
    def threads(self, config: Config) -> Iterable[Value]:
        """The threads in a block, which takes `threads / team` rows."""
        return sorted({max(config.team, n) for n in (128, 256, 512)})

    def default(self) -> Config:
        """Two vectors for each thread, in teams that read whole cache lines."""
        return self.nearest({"team": max(8, self.vectors // 2), "threads": 256})
