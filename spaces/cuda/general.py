"""The knobs of the plain schedule, which takes any declaration on any supported GPU."""

from collections.abc import Iterable

from tilewright.problems.problem import Problem
from tilewright.spaces.cuda.attention import Attention
from tilewright.spaces.cuda.gemm import Gemm
from tilewright.spaces.cuda.hardware import require_storable
from tilewright.spaces.cuda.mixed import Mixed
from tilewright.spaces.cuda.rivals import yield_to
from tilewright.spaces.cuda.tiled import Tiled
from tilewright.spaces.machine import Machine
from tilewright.spaces.space import Config, Space, Value, knob

_BOTH_WAYS = (
    *("bnorm", "conv", "deconv", "eltwise", "gnorm", "ip", "lnorm", "lrn", "pool", "prelu"),
    *("resampling", "shuffle", "softmax"),
)


class General(Space):
    name = "general"
    drivers = (
        *_BOTH_WAYS,
        *(f"backward.{driver}" for driver in _BOTH_WAYS),
        *("binary", "brgemm", "concat", "fragment", "grouped", "matmul", "reduction", "reorder"),
        *("sdpa", "sum"),
    )
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        require_storable(problem, machine)
        yield_to(problem, machine, Gemm, Mixed, Attention, Tiled)

    @knob
    def threads(self, config: Config) -> Iterable[Value]:
        """Threads in a block."""
        return 128, 256, 512

    @knob
    def vectors(self, config: Config) -> Iterable[Value]:
        """Vectors of the output that each thread computes."""
        return 1, 2, 4

    def default(self) -> Config:
        return self.nearest({"threads": 256, "vectors": 2})
