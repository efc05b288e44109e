"""The knobs of the elementwise schedule, which the row and window schedules also have."""

from collections.abc import Iterable
from math import prod

from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import greatest
from tilewright.runtime.config import Config, Value
from tilewright.schedules.space import Space, knob
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import MANY_THREADS, thread_counts

WORK_PER_THREAD = 16384
"""The element visits that another thread must take over to pay for waking it."""
_AWAKE_SHARE = 128
"""The same between the products of a composite kernel, where many threads would stand waiting."""


class StreamingSpace(Space):
    """A schedule that streams through memory. `visits` is how often it takes up each element."""

    share = WORK_PER_THREAD

    def __init__(self, problem: Problem, machine: Machine, visits: int = 1) -> None:
        super().__init__(problem, machine)
        tensors = {**problem.inputs, **problem.outputs}.values()
        self.work = max(1, visits * max(prod(spec.shape) for spec in tensors))
        self.bytes = max(1, sum(spec.nbytes for spec in tensors))
        for name, spec in problem.outputs.items():
            padded = prod(n * spec.layout.block(d) for d, n in enumerate(spec.outer_shape))
            if spec.type.bits == 4 and spec.span > padded:
                raise UnsupportedError(f"a 4-bit {name} cannot have gaps between its elements")

    @knob
    def threads(self, c: Config) -> Iterable[int]:
        """How many threads share the work. Small problems get few, as waking one takes time."""
        return thread_counts(self.machine.threads, self.work / self.share)

    @knob
    def vectors(self, c: Config) -> Iterable[int]:
        """How many vector registers of elements one step of the inner loop takes.

        More of them hide the latency of long chains of arithmetic, and need more registers.
        """
        return (1, 2, 4)

    def usual(self) -> dict[str, Value]:
        """What the default asks of the knobs above."""
        return {"threads": max(1, self.work // self.share), "vectors": 4}


def reduces(problem: Problem) -> bool:
    """Whether a problem that may be elementwise needs a reduction after all."""
    return "G" not in getattr(problem, "flags", "G") or bool(getattr(problem, "compensations", ()))


class ElementwiseSpace(StreamingSpace):
    name = "elementwise"
    drivers = (
        *("eltwise", "binary", "prelu", "sum", "concat", "shuffle", "reorder", "resampling"),
        *("fragment", "pointwise"),
        *("lnorm", "gnorm", "bnorm"),  # with their statistics given
        *("matmul", "ip", "brgemm", "conv", "deconv", "pool", "lrn"),  # when empty
    )
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        slides = problem.driver in ("pool", "lrn") and problem.outputs["dst"].span
        if problem.operations or reduces(problem) or slides:
            raise UnsupportedError("a reduction is not elementwise")
        if problem.driver == "fragment" and machine.threads >= MANY_THREADS:
            self.share = _AWAKE_SHARE

    def admit(self, ranged: Problem) -> None:
        slides = ranged.driver in ("pool", "lrn") and greatest(prod(ranged.outputs["dst"].shape))
        if greatest(ranged.operations) or slides:
            super().admit(ranged)

    def default(self) -> Config:
        return self.nearest(self.usual())
