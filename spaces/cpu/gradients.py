"""The knobs of the gradients that stream through memory: those of the forward schedules."""

from collections.abc import Iterable

from tilewright.problems.errors import UnsupportedError
from tilewright.problems.gradient import Gradient
from tilewright.problems.problem import Problem
from tilewright.spaces.cpu.elementwise import Streaming
from tilewright.spaces.cpu.rows import Rows
from tilewright.spaces.machine import Machine
from tilewright.spaces.space import Borrowing, Config, Value, knob

_ROW_DRIVERS = ("backward.softmax", "backward.lnorm", "backward.gnorm")
_LAYERS = ("backward.conv", "backward.deconv", "backward.ip")


class GradientPasses(Streaming):
    """Any gradient but that of attention. A dense layer's would be slow here, so it is refused."""

    name = "gradient_passes"
    drivers = (
        *_ROW_DRIVERS,
        *_LAYERS,
        *("backward.bnorm", "backward.eltwise", "backward.prelu"),
        *("backward.pool", "backward.lrn", "backward.resampling"),
    )
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine, visits=1 if problem.driver == "backward.eltwise" else 3)
        assert isinstance(problem, Gradient)
        if problem.operations and getattr(problem.forward, "groups", 1) == 1:
            raise UnsupportedError("a dense layer's weights have the GEMM's schedule")
        self.work = max(self.work, problem.operations // 2)

    def default(self) -> Config:
        return self.nearest(self.usual())


class GradientRows(Borrowing, lender=Rows):
    """The gradient has the rows of the forward problem."""

    name = "gradient_rows"
    drivers = _ROW_DRIVERS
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
    def rows(self, c: Config) -> Iterable[Value]:
        """No value is costly enough to keep, and rows that are split are the other schedule's."""
        return ["whole"]
