"""The knobs of attention without matrix units."""

from collections.abc import Iterable

from tilewright.problems.drivers.sdpa import AttentionProblem
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import ranges_in
from tilewright.runtime.config import Config, Value
from tilewright.schedules.gpu.rivals import yield_to
from tilewright.schedules.gpu.space import GpuSpace
from tilewright.schedules.space import knob
from tilewright.targets.machine import Machine

TILE = 64
"""The queries of a block, and the keys of one step."""

_LEAST_QUERIES = 8
_DENSE = ("query", "key", "value", "mask", "key_length", "sm_scale", "dropout")
# Along which dimension a product sums over each operand.
_SUMMED = {"query_scales": 3, "key_scales": 2, "value_scales": 2}


def require_dense(problem: AttentionProblem) -> None:
    """Refuse inputs beyond whole operands, masks, dropout and scales that can leave the sums."""
    if problem.by_sequence:
        raise UnsupportedError("this form of attention takes no cache or packed batch")
    for name, spec in problem.inputs.items():
        if name in _SUMMED and spec.shape[_SUMMED[name]] > 1:
            raise UnsupportedError(f"{name} must stay the same along a sum")
        if name not in (*_DENSE, *_SUMMED) and not name.startswith("dropout"):
            raise UnsupportedError(f"this form of attention takes no {name}")


class HeadsSpace(GpuSpace):
    """Attention over whole operands, whose results are `width` wide. With few queries, the heads
    that share keys are `packed` into the same `rows`."""

    drivers = ("sdpa",)

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        assert isinstance(problem, AttentionProblem)
        require_dense(problem)
        (_, heads, queries, self.head_size), (_, shared, _, self.width) = (
            problem.src.shape,
            problem.values.shape,
        )
        if not (problem.operations and self.head_size and self.width):
            raise UnsupportedError("there is nothing to multiply")
        if any(spec.type is DType.F64 for spec in problem.inputs.values()):
            raise UnsupportedError("its sums have 32 bits")
        self.packed = queries < TILE
        self.rows = queries * (heads // shared if self.packed else 1)

    def admit(self, ranged: Problem) -> None:
        """The batch and the lengths may be known only at run time."""
        assert isinstance(ranged, AttentionProblem)
        _, heads, queries, head_size = ranged.src.shape
        if ranges_in([heads, ranged.keys.shape[1], head_size, ranged.dst.shape[3]]):
            super().admit(ranged)
        self.packed &= not ranges_in([queries])


class OnlineSpace(HeadsSpace):
    name = "online"
    version = 1

    def __init__(self, problem: Problem, machine: Machine) -> None:
        super().__init__(problem, machine)
        yield_to(self, "attention", "attention_fp8", "attention_mma", "flash")
        if self.rows < _LEAST_QUERIES:
            raise UnsupportedError(f"a tile needs {_LEAST_QUERIES} queries that share their keys")

    @knob
    def columns(self, config: Config) -> Iterable[Value]:
        """The columns of the result that a block sums. Each such block computes the scores anew."""
        return (64, 128) if self.width > 64 else (64,)

    @knob
    def depth(self, config: Config) -> Iterable[Value]:
        """The elements of a query and a key that are staged between two barriers."""
        return 4, 8

    def default(self) -> Config:
        return self.nearest({"columns": 128, "depth": 8})
