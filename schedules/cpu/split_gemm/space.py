"""The knobs of the GEMM schedule when threads share K."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from functools import wraps
from math import lcm

from tilewright.problems.drivers.contraction import ContractionProblem
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config, Value
from tilewright.schedules.cpu.gemm.shape import GemmShape, gemm_shape
from tilewright.schedules.cpu.gemm.space import GemmSpace
from tilewright.schedules.space import Knob, Space, knob, packing_knob
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import MANY_THREADS, ceil_div

SHORTEST_RUN = 512
MOST_RESULTS, MOST_RESULTS_A_THREAD = 16384, 1024
"""With more than both, the rows and columns are enough to share out."""


class RunsSpace(Space):
    """A space whose knob `splits` cuts K into runs. Its other knobs are the GEMM's, for one run."""

    @abstractmethod
    def gemm(self, c: Config) -> GemmSpace: ...


def gemm_knobs(packs: bool) -> dict[str, Knob[Value]]:
    """Those of a `RunsSpace`. Only if it `packs` constants can they change their layout."""

    def delegated(theirs: Knob[Value]) -> Knob[Value]:
        @wraps(theirs.values, assigned=["__doc__"])
        def values(space: RunsSpace, c: Config) -> Iterable[Value]:
            gemm = space.gemm(c)
            return gemm.knobs[theirs.values.__name__].values(gemm, c)

        return Knob(values, packs and theirs.changes_packing)

    return {name: delegated(theirs) for name, theirs in GemmSpace.knobs.items()}


class _Runs(GemmSpace):
    """The product with each of so many runs of K as a batch."""

    def __init__(self, problem: Problem, machine: Machine, runs: int) -> None:
        self._runs = runs
        super().__init__(problem, machine)

    def shape_of(self, problem: ContractionProblem) -> GemmShape:
        s = gemm_shape(problem)
        self.is_ragged = s.k % self._runs > 0
        return replace(s, batch=s.batch * self._runs, k=ceil_div(s.k, self._runs))

    @knob
    def src(self, c: Config) -> Iterable[str]:
        """The test for the end of K belongs in a copy, and not in the inner loop."""
        return ["copy"] if self.is_ragged else GemmSpace.src.values(self, c)

    def instructions(self, c: Config) -> float:
        """It takes eight sums to keep a core busy, and fewer are no sooner done."""
        sums = self.shape.m * ceil_div(self.shape.n, self.lanes(c))
        return super().instructions(c) * max(1, 8 / sums)


class SplitGemmSpace(RunsSpace):
    name = "split_gemm"
    drivers = ("matmul", "ip")
    version = 2

    @packing_knob
    def splits(self, c: Config) -> Iterable[int]:
        """The runs that K is cut into, for threads to share. A last parallel region adds up their
        partial sums in order. They are equal, or for floats on many threads, nearly so."""
        return self._counts

    knobs = {"splits": splits} | gemm_knobs(packs=True)

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        assert isinstance(problem, ContractionProblem)
        self._shape = s = gemm_shape(problem)
        given, threads = (
            (*problem.attributes.scales, *problem.attributes.zero_points),
            machine.threads,
        )
        step = lcm(16, s.group or 1, *(size for each in given for size in each.groups))
        floats = not (given or problem.src.type.is_integer or problem.wei.type.is_integer)
        pads = floats and problem.wei.type.bits >= 16 and threads >= MANY_THREADS
        self._counts = [
            n
            for n in range(min(threads, s.k // SHORTEST_RUN), 1, -1)
            if s.k % (n * step) == 0 or (pads and threads % n <= threads // 16)
        ]
        one_axis = problem.driver == "matmul" or len(problem.src.shape) == 2
        few = 0 < s.batch * s.m * s.n <= max(MOST_RESULTS, MOST_RESULTS_A_THREAD * threads)
        if not (self._counts and one_axis and few):
            raise UnsupportedError("only a long sum with few results is split among threads")
        self._gemms: dict[int, GemmSpace] = {}

    def gemm(self, c: Config) -> GemmSpace:
        if c.splits not in self._gemms:
            self._gemms[c.splits] = _Runs(self.problem, self.machine, c.splits)
        return self._gemms[c.splits]

    def default(self) -> Config:
        """The most runs, since threads then read the least, unless fewer share out better."""
        threads, counts = self.machine.threads, self._counts
        dividing = [n for n in counts if threads % n == 0]
        equal = [n for n in dividing if self._shape.k % n == 0]
        tried = {*counts[:1], *dividing[:1], *equal[:1]} if threads >= MANY_THREADS else counts[:1]
        wanted = (Config({"splits": n}) for n in sorted(tried, reverse=True))
        return min((self.nearest({**self.gemm(c).default(), **c}) for c in wanted), key=self._time)

    def _time(self, c: Config) -> float:
        gemm = self.gemm(c)
        busiest = gemm.tasks(c).imbalance(c.threads) / c.threads
        return gemm.tile_cost(c) * gemm.overhead(c) * busiest

    def leads(self) -> bool:
        s = self._shape
        return s.batch * ceil_div(s.m, 32) * ceil_div(s.n, 64) < self.machine.threads
