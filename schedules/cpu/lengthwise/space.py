"""The knobs of the schedule whose lanes run along the sum."""

from collections.abc import Iterable

from tilewright.problems.drivers.contraction import ContractionProblem
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.estimates import SURELY_FASTER, lengthwise_cycles, product_cycles
from tilewright.schedules.cpu.gemm.shape import gemm_shape
from tilewright.schedules.cpu.gemm.space import WORK_PER_THREAD
from tilewright.schedules.space import Space, knob
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div, thread_counts


class LengthwiseSpace(Space):
    """For a few columns; or for a few rows against weights that lie along the sum and vary."""

    name = "lengthwise"
    drivers = ("matmul", "ip", "conv", "deconv")
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        assert isinstance(problem, ContractionProblem)
        s = self.shape = gemm_shape(problem)
        self.mma = s.mmas(machine.target)[-1]
        self.lanes = machine.target.vector_bits // self.mma.accumulator.bits
        along = s.a_along_k and (s.b_along_k or s.n == 1 or not problem.variable_weights)
        narrow = s.n < self.lanes or (s.m <= 4 and problem.variable_weights)
        plain = not (s.scale_group or s.zero_group or s.is_flat)
        if not (problem.operations and along and narrow and plain and s.k > self.lanes // 2):
            raise UnsupportedError("only a few long dot products are taken lengthwise")
        self._cycles = lengthwise_cycles(s, machine)
        self.work = problem.operations / 2 / self.lanes + 4 * s.batch * s.m * s.n

    @knob
    def columns(self, c: Config) -> Iterable[int]:
        """The columns of a register tile. Each has a vector of partial sums for every row."""
        return range(1, min(self.shape.n, 8) + 1)

    @knob
    def rows(self, c: Config) -> Iterable[int]:
        """The rows of a register tile. Its sums, a vector for each column and two more must fit."""
        most = (self.machine.target.registers - 2 - c.columns) // c.columns
        return range(1, max(1, min(most, self.shape.m, 8)) + 1)

    @knob
    def threads(self, c: Config) -> Iterable[int]:
        """The threads that share the rows, or the columns if there are more of those."""
        return thread_counts(self.machine.threads, self.work / WORK_PER_THREAD)

    def leads(self) -> bool:
        """An MMA instruction does `k_pack` products a lane, which makes up for some idle lanes."""
        s, mma = self.shape, self.shape.mmas(self.machine.target)[0]
        usual = product_cycles(s, self.machine)
        if mma.has_tile_registers and s.m >= mma.m:  # Ragged rows are copied, a line at a time.
            usual += 3 * s.batch * s.m * ceil_div(s.k, mma.k) * (s.k % mma.k > 0)
        elif s.k >= 4 * self.lanes and min(4 * s.n / self.lanes, s.m / 2) * mma.k_pack <= 1:
            return True
        return self._cycles < SURELY_FASTER * usual

    def default(self) -> Config:
        columns = 8 if self.shape.m == 1 else self.machine.target.registers // 8
        threads = max(1, int(self.work / WORK_PER_THREAD))
        return self.nearest({"columns": columns, "rows": 8, "threads": threads})
