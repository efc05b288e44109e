"""The knobs of the GEMM schedule when threads share K."""

from collections.abc import Iterable
from dataclasses import replace
from math import lcm

from tilewright.problems.drivers.contraction import ContractionProblem
from tilewright.problems.errors import UnsupportedError
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.gemm.shape import GemmShape, gemm_shape
from tilewright.schedules.cpu.gemm.space import GemmSpace
from tilewright.schedules.space import Space, packing_knob
from tilewright.targets.sizes import ceil_div

SHORTEST_RUN = 512
MOST_RESULTS = 16384
"""Beyond this, adding up the runs on one thread costs more than it can gain."""


class SplitGemmSpace(GemmSpace):
    name = "split_gemm"
    drivers = ("matmul", "ip")

    def shape_of(self, problem: ContractionProblem) -> GemmShape:
        s = gemm_shape(problem)
        given = *problem.attributes.scales, *problem.attributes.zero_points
        step = lcm(16, s.group or 1, *(size for each in given for size in each.groups))
        counts = range(2, self.machine.threads + 1)
        fitting = [n for n in counts if s.k % (n * step) == 0 and s.k >= n * SHORTEST_RUN]
        one_axis = problem.driver == "matmul" or len(problem.src.shape) == 2
        if not (fitting and one_axis) or s.batch * s.m * s.n > MOST_RESULTS:
            raise UnsupportedError("only a long sum with few results is split among threads")
        self.runs = fitting[-1]
        return replace(s, batch=s.batch * self.runs, k=s.k // self.runs)

    admit = Space.admit

    @packing_knob
    def splits(self, c: Config) -> Iterable[int]:
        """The equal runs that K is cut into, one for each thread, or as near to that as divides K.
        A last parallel region adds up their partial sums."""
        return [self.runs]

    def instructions(self, c: Config) -> float:
        """It takes eight sums to keep a core busy, and fewer are no sooner done."""
        sums = self.shape.m * ceil_div(self.shape.n, self.lanes(c))
        return super().instructions(c) * max(1, 8 / sums)

    def leads(self) -> bool:
        tiles = self.shape.batch // self.runs * -(-self.shape.m // 32) * -(-self.shape.n // 64)
        return tiles < self.machine.threads
