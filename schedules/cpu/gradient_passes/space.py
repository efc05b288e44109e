"""The knobs of a gradient that is computed in passes over memory."""

from tilewright.problems.errors import UnsupportedError
from tilewright.problems.gradient import Gradient
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.elementwise.space import StreamingSpace
from tilewright.targets.machine import Machine

_LAYERS = ("backward.conv", "backward.deconv", "backward.ip")


class GradientPassesSpace(StreamingSpace):
    """Any gradient but that of attention. A dense layer's would be slow here, so it is refused."""

    name = "gradient_passes"
    drivers = (
        *("backward.softmax", "backward.lnorm", "backward.gnorm"),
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
