"""The knobs of the window schedule."""

from collections.abc import Iterable
from math import prod

from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.elementwise.space import StreamingSpace
from tilewright.schedules.space import knob
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div


class WindowSpace(StreamingSpace):
    """Lanes run along dst's innermost `run`, and a tile's pixels along the `line` outside it."""

    name = "window"
    drivers = ("pool", "lrn", "conv")
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine, visits=3)
        dst = problem.outputs["dst"]
        if not dst.span:
            raise UnsupportedError("an empty result has no windows")
        if problem.driver == "conv":
            taps = prod(problem.inputs["wei"].shape[2 - len(dst.shape) :])
            if problem.operations != 2 * taps * prod(dst.shape):
                raise UnsupportedError("a window sums over taps, and not over channels")
            if dst.layout.blocks or dst.layout.strides[1] == 1:
                raise UnsupportedError(
                    "with channels innermost, the depthwise schedule does better"
                )
        levels = [*(dst.outer_shape[d] for d in dst.order), *(n for _, n in dst.layout.blocks)]
        *_, self.line, self.run = [1, 1, *(size for size in levels if size > 1)]

    def admit(self, ranged: Problem) -> None:
        """The batch and the image's sides may vary."""

    @knob
    def vectors(self, c: Config) -> Iterable[int]:
        """The width of a tile along dst's innermost dimension, in vector registers."""
        return [n for n in (1, 2, 4, 8) if n <= self.machine.target.registers // 4]

    @knob
    def pixels(self, c: Config) -> Iterable[int]:
        """The height of a tile: how many neighbouring pixels are computed together.

        They share the loads of weights and of overlapping windows. Each has `vectors` accumulators,
        which together take at most half of the registers.
        """
        vectors = min(c.vectors, ceil_div(self.run, self.machine.target.lanes))
        return range(1, min(self.line, 8, self.machine.target.registers // 2 // vectors) + 1)

    def default(self) -> Config:
        """Eight accumulators hide the latency, and weights are shared by twice as many."""
        lanes, weighted = self.machine.target.lanes, "wei" in self.problem.inputs
        vectors = min(ceil_div(self.run, lanes), 8 if self.line == 1 else 4)
        vectors = 1 << (vectors - 1).bit_length()
        pixels = (16 if weighted else 8) // vectors
        return self.nearest(self.usual() | {"vectors": vectors, "pixels": pixels})
