"""What the spaces of the portable GPU schedules share."""

from tilewright.problems.problem import Problem
from tilewright.schedules.space import Space
from tilewright.targets.machine import Machine


class GpuSpace(Space):
    """The space of a schedule that is written in `lang.gpu`, and so serves every device."""

    family = "gpu"

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        if require := machine.target.backend.require:
            require(problem, machine)
        self.most_threads = machine.target.backend.block_threads

    def block_sizes(self, least: int = 0) -> list[int]:
        """The usual numbers of threads that the device allows, each raised to the `least`."""
        return sorted({max(least, n) for n in (128, 256, 512) if n <= self.most_threads})
