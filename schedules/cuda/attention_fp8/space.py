"""The knobs of fp8 attention on Hopper, which are those of f16."""

from collections.abc import Iterable
from dataclasses import replace

from tilewright.problems.drivers.sdpa import AttentionProblem
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config, Value
from tilewright.schedules.cuda.attention.space import CudaAttentionSpace
from tilewright.schedules.cuda.shape import FP8
from tilewright.schedules.space import DelegatingSpace, knob

_DENSE = ("query", "key", "value", "mask", "key_length", "sm_scale", "dropout")
# Along which dimension a product sums over each operand.
_SUMMED = {"query_scales": 3, "key_scales": 2, "value_scales": 2}


def is_fp8(problem: AttentionProblem) -> bool:
    """Whether all three operands are, and their sums may be those of the tensor cores."""
    specs = problem.src, problem.keys, problem.values
    return all(s.type in FP8 for s in specs) and problem.attributes.acc_mode in ("relaxed", "any")


def require_dense(problem: AttentionProblem) -> None:
    """Refuse inputs beyond whole operands, masks, dropout and scales that can leave the sums."""
    if problem.by_sequence:
        raise UnsupportedError("this form of attention takes no cache or packed batch")
    for name, spec in problem.inputs.items():
        if name in _SUMMED and spec.shape[_SUMMED[name]] > 1:
            raise UnsupportedError(f"the tensor cores need {name} that stay the same along a sum")
        if name not in (*_DENSE, *_SUMMED) and not name.startswith("dropout"):
            raise UnsupportedError(f"this form of attention takes no {name}")


class AttentionFp8Space(DelegatingSpace, delegate=CudaAttentionSpace):
    name = "attention_fp8"
    drivers = ("sdpa",)
    version = 1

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
