"""The knobs of the schedule that keeps a row in registers."""

from collections.abc import Iterable
from math import gcd
from typing import Any

from tilewright.problems.errors import UnsupportedError
from tilewright.problems.sizes import Size, greatest, least
from tilewright.runtime.config import Config, Value
from tilewright.schedules.gpu.space import GpuSpace
from tilewright.schedules.space import knob
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div

_MOST_VALUES = 32  # that a thread holds: the largest team leaves it 64 registers
_VECTOR_BITS, _LEAST_TEAM = 128, 8


class GpuRowsSpace(GpuSpace):
    """A `team` of threads takes a row along `axis`, in vectors of up to `widest` lanes."""

    name = "rows"
    drivers = ("softmax", "lnorm")
    version = 1

    def __init__(self, problem: Any, machine: Machine) -> None:
        super().__init__(problem, machine)
        self._teams = [1 << bit for bit in range(self.most_threads.bit_length())]
        src, self.longest = problem.src, self.most_threads * _MOST_VALUES
        self.axis = problem.axis if problem.driver == "softmax" else len(src.shape) - 1
        self.admit(problem)
        length = src.shape[self.axis]
        if not src.span or length > self.longest:
            raise UnsupportedError(f"rows must have 1 to {self.longest} elements")
        self.widest = _VECTOR_BITS // max(8, src.type.bits)
        self._lanes = gcd(length, self.widest)
        self._vectors = length // self._lanes

    def admit(self, ranged: Any) -> None:
        src = ranged.src
        if src.layout.strides[self.axis] != 1 or src.layout.blocks or ranged.dst.layout.blocks:
            raise UnsupportedError("the rows are not contiguous")
        self._length = src.shape[self.axis]

    @knob
    def team(self, config: Config) -> Iterable[Value]:
        """The threads that share one row and hold it in their registers. Up to 32 reduce by
        shuffles alone, and more go through shared memory. Rows whose length is known only at run
        time take the least team, from this one up, that holds them."""
        if isinstance(self._length, Size):
            return [_LEAST_TEAM]
        fitting = [
            n for n in self._teams if ceil_div(self._vectors, n) * self._lanes <= _MOST_VALUES
        ]
        return [n for n in fitting if n < 2 * self._vectors]

    @knob
    def threads(self, config: Config) -> Iterable[Value]:
        """The threads in a block, which takes `threads / team` rows."""
        return self.block_sizes(config.team)

    def default(self) -> Config:
        """Two vectors for each thread, in teams that read whole cache lines."""
        return self.nearest({"team": max(_LEAST_TEAM, self._vectors // 2), "threads": 256})

    def teams(self, config: Config, lanes: int) -> list[tuple[int, int]]:
        """Each team that some call takes, with the longest row that it does."""
        if not isinstance(self._length, Size):
            return [(config.team, self._length)]
        if lanes == self.widest:
            ladder = [(n, 2 * lanes * n) for n in self._teams if n >= config.team]
        else:  # Each load has its own address, so threads hold fewer, and the steps are longer.
            ladder = [(n, 8 * n) for n in self._teams[self._teams.index(config.team) :: 2]]
        ladder = [each for each in ladder if each[1] < self.longest] + [
            (self._teams[-1], self.longest)
        ]
        ladder = [each for each in ladder if each[1] >= least(self._length)]
        enough = next((i for i, (_, n) in enumerate(ladder) if n >= greatest(self._length)), None)
        return ladder if enough is None else ladder[: enough + 1]
