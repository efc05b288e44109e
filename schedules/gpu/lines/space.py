"""The knobs of the GPU's schedule for scans, folds and gathers."""

from collections.abc import Iterable

from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.gpu.space import GpuSpace
from tilewright.schedules.space import knob


class GpuLinesSpace(GpuSpace):
    name = "lines"
    drivers = ("custom",)
    version = 1

    def admit(self, ranged: Problem) -> None:
        """Any size may be known only at run time."""

    @knob
    def threads(self, c: Config) -> Iterable[int]:
        """The most threads that share one line."""
        return 8, 32, 128, 256, 512, 1024

    @knob
    def vectors(self, c: Config) -> Iterable[int]:
        """The most adjacent elements that a thread takes at a time."""
        return 1, 2, 4, 8

    @knob
    def lanes(self, c: Config) -> Iterable[str]:
        """Whether threads lie `along` each line, `across` lines, or as suits the `layout`."""
        return "layout", "along", "across"

    def default(self) -> Config:
        largest = max(self.problem.inputs.values(), key=lambda spec: spec.nbytes)
        return self.nearest({"threads": 1024, "vectors": 128 // largest.type.bits})
