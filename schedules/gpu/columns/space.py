"""The knobs of the schedule for reductions down columns."""

from collections.abc import Iterable
from math import gcd, prod
from typing import Any

from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config, Value
from tilewright.schedules.gpu.space import GpuSpace
from tilewright.schedules.space import knob
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div

_LEAST_ROWS = 50  # `general` unrolls fewer
_VECTOR_BITS = 128


class ColumnsSpace(GpuSpace):
    """Each of `vectors` of `lanes` neighbouring results combines that many `rows` of terms."""

    name = "columns"
    drivers = ("reduction", "bnorm", "backward.bnorm", "backward.lnorm")
    version = 1

    def __init__(self, problem: Any, machine: Machine) -> None:
        super().__init__(problem, machine)
        src = problem.inputs["diff_dst" if "diff_bia" in problem.outputs else "src"]
        kept = _kept_axes(problem)
        moving = [d for d in src.order if src.shape[d] > 1]
        if src.layout.blocks or not src.span or not moving or moving[-1] not in kept:
            raise UnsupportedError("no reduction keeps the innermost axis")
        self.lanes = gcd(src.shape[moving[-1]], _VECTOR_BITS // max(16, src.type.bits))
        self.line = src.shape[moving[-1]] // self.lanes
        self.vectors = prod(src.shape[d] for d in kept) // self.lanes
        self.rows = prod(src.shape) // self.vectors // self.lanes
        if self.rows < _LEAST_ROWS:
            raise UnsupportedError(f"a column must have {_LEAST_ROWS} elements")

    def admit(self, ranged: Problem) -> None:
        """Any size may be known only at run time."""

    @knob
    def width(self, config: Config) -> Iterable[Value]:
        """The threads that lie across a block's strip of columns, with a vector each."""
        fitting = [1 << bit for bit in range(8) if 1 << bit < 2 * self.line]
        return [n for n in fitting if n >= 8] or fitting[-1:]

    @knob
    def threads(self, config: Config) -> Iterable[Value]:
        """The threads in a block, which reads `threads / width` rows at a time."""
        return self.block_sizes()

    @knob
    def unroll(self, config: Config) -> Iterable[Value]:
        """The rows that a thread loads before it combines any. More of them hide more latency."""
        return 2, 4, 8

    @knob
    def parts(self, config: Config) -> Iterable[Value]:
        """The blocks that share the rows of a strip. If there are several, a second launch
        combines their results."""
        strips = ceil_div(self.vectors, config.width)
        most = ceil_div(self.rows, config.threads // config.width * config.unroll)
        filling = (self.machine.threads * resident // strips for resident in (1, 2, 3, 4, 6, 8))
        return sorted({1, *(min(most, max(1, n)) for n in filling)})

    def default(self) -> Config:
        """Two large blocks for each processor. Short columns take one launch, in narrow strips."""
        if self.rows <= 1024 and self.rows * self.vectors <= 1 << 18:
            return self.nearest({"width": 8, "threads": 512, "unroll": 8, "parts": 1})
        parts = 2 * self.machine.threads // ceil_div(self.vectors, min(32, self.line))
        threads = 512 if self.rows >= 512 else 128
        return self.nearest({"width": 32, "threads": threads, "unroll": 4, "parts": parts})


def _kept_axes(problem: Any) -> list[int]:
    """The dimensions of src that the reductions in question keep; none if there are none."""
    rank = len(problem.inputs["src"].shape)
    if problem.driver == "reduction":
        return [d for d in range(rank) if d not in problem.axes]
    if problem.outputs.keys() & {"diff_scale", "diff_shift", "diff_bia"}:
        return [rank - 1 if problem.driver == "backward.lnorm" else 1]
    norm = getattr(problem, "forward", problem)
    return [1] if norm.driver == "bnorm" and "G" not in norm.flags else []
