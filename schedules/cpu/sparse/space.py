"""The knobs of sparse matmul."""

from collections.abc import Iterable

from tilewright.problems.drivers.sparse import Sparse
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.gemm.space import WORK_PER_THREAD
from tilewright.schedules.space import Space, knob, packing_knob
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div, thread_counts


class SparseSpace(Space):
    """Lanes run along the dense operand's own dimension, of `length`: N, or M if wei is sparse."""

    name = "sparse"
    drivers = ("sparse",)
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        assert isinstance(problem, Sparse)
        self.sparse, self.gathers = problem, problem.encoding.operand == "src"
        self.length = problem.dense.dst.shape[self.gathers]
        self.work = problem.operations / 2 / min(self.length, machine.target.lanes)

    @packing_knob
    def vectors(self, c: Config) -> Iterable[int]:
        """The width in vectors of a panel of the dense operand. Each entry's index and value are
        loaded once for a panel, and the panel should fit in L2."""
        most = min(ceil_div(self.length, self.machine.target.lanes), 16)
        return range(1, min(most, self.machine.target.registers - 4) + 1)

    @knob
    def threads(self, c: Config) -> Iterable[int]:
        """The threads that share the panels and, if src is sparse, their rows."""
        return thread_counts(self.machine.threads, self.work / WORK_PER_THREAD)

    def default(self) -> Config:
        threads = max(1, min(self.machine.threads, int(self.work / WORK_PER_THREAD)))
        vectors = ceil_div(self.length, self.machine.target.lanes)
        fitting = max(2, self.machine.l2 // 2 // self._column_bytes())
        panels = max(
            ceil_div(vectors, min(4, fitting)),
            1 if self.gathers else threads,
        )
        return self.nearest({"vectors": ceil_div(vectors, panels), "threads": threads})

    def _column_bytes(self) -> int:
        """What one vector of a panel takes over all the columns that an entry may name."""
        return 4 * self.machine.target.lanes * self.sparse.matrix.shape[1]
