"""The knobs of the gradient of a row reduction: those of its forward schedule."""

from collections.abc import Iterable

from tilewright.problems.errors import UnsupportedError
from tilewright.problems.gradient import Gradient
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.rows.space import RowsSpace
from tilewright.schedules.space import DelegatingSpace, knob
from tilewright.targets.machine import Machine


class GradientRowsSpace(DelegatingSpace, delegate=RowsSpace):
    """The gradient has the rows of the forward problem."""

    name = "gradient_rows"
    drivers = ("backward.softmax", "backward.lnorm", "backward.gnorm")
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        if self.inner.default().rows == "split":
            raise UnsupportedError("its rows are too few or too long to take whole")

    def model(self) -> Problem:
        assert isinstance(self.problem, Gradient)
        forward: Problem = self.problem.forward
        return forward

    @knob
    def rows(self, c: Config) -> Iterable[str]:
        """Always `whole`: one thread takes a row through every stage while it is in the cache.

        No value is costly enough to keep, and `gradient_passes` is the schedule that splits rows.
        """
        return ["whole"]
