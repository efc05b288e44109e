"""The knobs of the schedule that keeps the rows of a gradient in registers."""

from collections.abc import Iterable
from math import gcd, prod
from typing import Any

from tilewright.problems.errors import UnsupportedError
from tilewright.runtime.config import Config, Value
from tilewright.schedules.gpu.space import GpuSpace
from tilewright.schedules.space import knob
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div

_MOST_VALUES = 16  # of a row that a thread holds, from each input
_REGISTERS = 1 << 16  # of a processor
_VECTOR_BITS = 128


class GpuGradientRowsSpace(GpuSpace):
    """A `team` of threads takes a row along `axis`, in vectors of `lanes`.

    Each thread keeps `sums` results for each of its columns, for the gradients of scale and shift.
    """

    name = "gradient_rows"
    drivers = ("backward.softmax", "backward.lnorm")
    version = 1

    def __init__(self, problem: Any, machine: Machine) -> None:
        super().__init__(problem, machine)
        forward, self.sums = problem.forward, len(problem.outputs) - 1
        src, dst = forward.src, forward.dst
        self.axis = forward.axis if forward.driver == "softmax" else len(src.shape) - 1
        self._largest_team = min(512 if self.sums else 1024, self.most_threads)
        length = src.shape[self.axis]
        if any(spec.layout.strides[self.axis] != 1 or spec.layout.blocks for spec in (src, dst)):
            raise UnsupportedError("the rows are not contiguous")
        if not src.span or not 1 < length <= self._largest_team * _MOST_VALUES:
            raise UnsupportedError(
                f"rows must have 2 to {self._largest_team * _MOST_VALUES} elements"
            )
        self.lanes = gcd(length, _VECTOR_BITS // max(16, src.type.bits))
        self.vectors, self.rows = length // self.lanes, prod(src.shape) // length

    @knob
    def team(self, config: Config) -> Iterable[Value]:
        """The threads that share one row and hold it in their registers. Up to 32 reduce by
        shuffles alone, and more go through shared memory."""
        teams = (1 << bit for bit in range(self._largest_team.bit_length()))
        return [n for n in teams if self._values(n) <= _MOST_VALUES and n < 2 * self.vectors]

    @knob
    def threads(self, config: Config) -> Iterable[Value]:
        """The threads in a block, which takes `threads / team` rows at a time."""
        return self.block_sizes(config.team)

    @knob
    def walk(self, config: Config) -> Iterable[Value]:
        """With `once`, a team takes one row. With `loop`, only the blocks that fit at once are
        launched, and each takes many rows. `prefetch` is a loop that asks L2 for the next row."""
        return ("prefetch", "loop") if self.sums else ("once", "prefetch", "loop")

    def default(self) -> Config:
        """Two vectors for each thread, in teams that read whole cache lines."""
        team = max(8, self.vectors // 2)
        return self.nearest({"team": team, "threads": 256 if self.sums else 128})

    def resident(self, config: Config) -> int:
        """How many blocks fit a processor, by an estimate of the registers that a thread needs."""
        registers = 40 + self._values(config.team) * (3 + self.sums)
        return max(1, min(1024, _REGISTERS // registers) // int(config.threads))

    def blocks(self, config: Config) -> int:
        """The blocks of the launch. Those that loop all take about as many rows."""
        every = ceil_div(self.rows, config.threads // config.team)
        rounds = ceil_div(every, self.machine.threads * self.resident(config))
        return every if config.walk == "once" else ceil_div(every, rounds)

    def prefetches(self, config: Config) -> bool:
        """Whether it is asked for, and there is a next row."""
        at_once = self.blocks(config) * config.threads // config.team
        return bool(config.walk == "prefetch" and at_once < self.rows)

    def _values(self, team: int) -> int:
        return ceil_div(self.vectors, team) * self.lanes
