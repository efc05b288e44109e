"""The knobs of the plain schedule, which takes any declaration on any supported GPU."""

from collections.abc import Iterable

from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config, Value
from tilewright.schedules.gpu.rivals import yield_to
from tilewright.schedules.gpu.space import GpuSpace
from tilewright.schedules.space import knob
from tilewright.targets.machine import Machine

_BOTH_WAYS = (
    *("bnorm", "conv", "deconv", "eltwise", "gnorm", "ip", "lnorm", "lrn", "pool", "prelu"),
    *("resampling", "shuffle", "softmax"),
)


class GeneralSpace(GpuSpace):
    name = "general"
    drivers = (
        *_BOTH_WAYS,
        *(f"backward.{driver}" for driver in _BOTH_WAYS),
        *("binary", "brgemm", "concat", "fragment", "grouped", "matmul", "reduction", "reorder"),
        *("dynamic_quantize", "pointwise", "sdpa", "sum"),
    )
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        yield_to(
            self, "gemm", "mixed", "multistage", "attention", "flash", "tiled", "depthwise_gradient"
        )

    def admit(self, ranged: Problem) -> None:
        """Any size may be known only at run time."""

    @knob
    def threads(self, config: Config) -> Iterable[Value]:
        """The threads in a block, which is also the most that share one element of a reduction."""
        return self.block_sizes()

    @knob
    def vectors(self, config: Config) -> Iterable[Value]:
        """The vectors of up to 16 bytes of the output that each thread computes. All their loads
        are issued first, so more of them hide more latency."""
        return 1, 2, 4

    def default(self) -> Config:
        return self.nearest({"threads": 256, "vectors": 2})
