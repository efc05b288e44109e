"""The knobs of the elementwise schedule."""

from collections.abc import Iterable
from math import log2

from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.spaces.cpu.sizes import thread_counts
from tilewright.spaces.machine import Machine
from tilewright.spaces.space import Config, Space, Value, knob

ELEMENTS_PER_THREAD = 16384
"""What a second thread must take over to pay for waking it."""


class Elementwise(Space):
    name = "elementwise"
    drivers = ("eltwise", "matmul", "ip", "brgemm", "conv", "deconv")
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        if problem.operations:
            raise UnsupportedError("a sum of products is not elementwise")
        self.elements = max(1, problem.outputs["dst"].span)

    @knob
    def vectors(self, c: Config) -> Iterable[Value]:
        """Registers of elements in one pass of the inner loop."""
        return (1, 2, 4)

    @knob
    def threads(self, c: Config) -> Iterable[Value]:
        return thread_counts(self.machine.threads, self.elements / ELEMENTS_PER_THREAD)

    def default(self) -> Config:
        return self.nearest({"vectors": 2, "threads": max(1, self.elements // ELEMENTS_PER_THREAD)})

    def features(self, config: Config) -> dict[str, float]:
        return {
            "work_per_thread": log2(self.elements / config.threads),
            "thread_share": config.threads / self.machine.threads,
        }
