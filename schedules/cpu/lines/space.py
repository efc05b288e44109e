"""The knobs of the schedule for scans, folds and gathers."""

from collections.abc import Iterable

from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.elementwise.space import StreamingSpace
from tilewright.schedules.space import knob


class LinesSpace(StreamingSpace):
    name = "lines"
    drivers = ("custom",)
    version = 1

    def admit(self, ranged: Problem) -> None:
        """Any size may be known only at run time."""

    @knob
    def vectors(self, c: Config) -> Iterable[int]:
        """The most vector registers that one state takes. Several states get fewer each."""
        return 1, 2, 4, 8

    @knob
    def lanes(self, c: Config) -> Iterable[str]:
        """Whether vectors lie `along` each line, `across` lines, or as suits the `layout`."""
        return "layout", "along", "across"

    @knob
    def prefetch(self, c: Config) -> Iterable[int]:
        """How many bytes ahead to ask for rows that are gathered, or that lie far apart."""
        return 0, 2048, 4096, 8192, 16384, 32768

    def default(self) -> Config:
        return self.nearest({"threads": self.machine.threads, "vectors": 8, "prefetch": 16384})
