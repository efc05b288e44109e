"""The knobs of fp8 attention on Hopper, which are those of f16."""

from collections.abc import Iterable
from dataclasses import replace

from tilewright.problems.drivers.sdpa import AttentionProblem
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config, Value
from tilewright.schedules.cuda.attention.space import CudaAttentionSpace
from tilewright.schedules.gpu.online.space import require_dense
from tilewright.schedules.gpu.shape import FP8
from tilewright.schedules.space import DelegatingSpace, knob


def is_fp8(problem: AttentionProblem) -> bool:
    """Whether all three operands are, and their sums may be those of the tensor cores."""
    specs = problem.src, problem.keys, problem.values
    return all(s.type in FP8 for s in specs) and problem.attributes.acc_mode in ("relaxed", "any")


class AttentionFp8Space(DelegatingSpace, delegate=CudaAttentionSpace):
    name = "attention_fp8"
    drivers = ("sdpa",)
    version = 3

    def model(self) -> Problem:
        p = self.problem
        assert isinstance(p, AttentionProblem)
        require_dense(p)
        if not is_fp8(p) or p.src.type is not p.keys.type:
            raise UnsupportedError("query, key and value must be fp8, with relaxed sums")
        if p.keys.order[-1] != 2 and p.variable_keys:
            raise UnsupportedError("a key length needs contiguous heads")
        src, keys, values = (replace(s, type=DType.F16) for s in (p.src, p.keys, p.values))
        return replace(
            p, src=src, keys=keys, values=values, attributes=replace(p.attributes, scales=())
        )

    @knob
    def split(self, config: Config) -> Iterable[Value]:
        """As for `attention`. The parts are added up where keys and values were, and keys of fp8
        leave room for that only beside values that are half as wide."""
        room = self.inner.head_size <= 2 * self.inner.width
        return self.delegate.knobs["split"].values(self.inner, config) if room else [1]
