"""Dropout, stochastic rounding and computed scales, which a second pass applies to a result."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from tilewright.problems import tags
from tilewright.problems.attributes import Attributes, DepthwiseOp, Dropout, GateOp, Quantizer
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import ConflictError, UnsupportedError
from tilewright.problems.primitive import Primitive
from tilewright.problems.problem import Problem
from tilewright.problems.randomness import dropout_inputs
from tilewright.problems.tensor import TensorSpec

NARROW_FLOATS = (DType.BF16, DType.F16, DType.F8_E5M2, DType.F8_E4M3, DType.F4_E2M1)
SCALE_LIMITS = 0.125, 448.0  # oneDNN's, under dynamic_fp
ROUNDING_STREAM = 2**30  # an offset that keeps rounding's random numbers apart from dropout's
_DRIVERS = ("matmul", "ip", "conv", "deconv", "eltwise", "softmax", "reorder")


def is_staged(problem: Problem) -> bool:
    given = problem.attributes
    dropout = given.dropout and problem.driver != "sdpa"  # It drops its probabilities itself.
    return bool(dropout or given.rounding_seed is not None or computed_scales(given))


def computed_scales(attributes: Attributes) -> Quantizer | None:
    return next((each for each in attributes.scales if each.rule), None)


@dataclass(frozen=True)
class Staged(Problem):
    """The `whole` primitive, as a `first` one that gives f32, and all that follows it."""

    driver = "staged"

    whole: Primitive

    @staticmethod
    def of(whole: Primitive) -> "Staged":
        given, type = whole.attributes, whole.dst.type
        if computed_scales(given) and (type not in NARROW_FLOATS[2:] or given.zero_points):
            raise ConflictError(
                f"computed scales need an fp8 or fp4 dst and no zero points: {type}"
            )
        if given.rounding_seed is not None and type not in NARROW_FLOATS:
            raise ConflictError(f"stochastic rounding needs a float dst of 16 bits or less: {type}")
        unusual = any(isinstance(op, DepthwiseOp | GateOp) for op in given.post_ops)
        unusual |= len(whole.outputs) > 1
        if whole.driver not in _DRIVERS or unusual or type is DType.F64:
            raise UnsupportedError(
                f"dropout, stochastic rounding and computed scales are for {', '.join(_DRIVERS)}, "
                "without f64, compensation or the dw and gate post-ops"
            )
        return Staged(whole, attributes=given, inplace=whole.inplace, name=whole.name)

    @cached_property
    def first(self) -> Primitive:
        given, dst = self.attributes, self.whole.dst
        scales, zeros = (
            tuple(each for each in quantizers if each.argument != "dst")
            for quantizers in (given.scales, given.zero_points)
        )
        early = replace(
            given, scales=scales, zero_points=zeros, post_ops=(), dropout=None, rounding_seed=None
        )
        return replace(
            self.whole, dst=replace(dst, type=DType.F32), attributes=early, inplace=False
        )

    @cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        inputs, given = dict(self.whole.inputs), self.attributes
        if computed_scales(given):
            del inputs["dst_scales"]
        inputs |= dropout_inputs(given)
        if (seed := given.rounding_seed) is not None:
            default = seed if isinstance(seed, int) else None
            inputs["rounding_seed"] = TensorSpec.plain((1,), DType.S64, default)
        return inputs

    @cached_property
    def outputs(self) -> Mapping[str, TensorSpec]:
        outputs, given = {"dst": self.whole.dst}, self.attributes
        if computed_scales(given):
            outputs["dst_scales"] = self.whole.inputs["dst_scales"]
        if given.dropout and (tag := given.dropout.tag) != "undef":
            dst = self.whole.dst
            layout = dst.layout if tag == "any" else tags.layout(tag, dst.shape)
            outputs["dropout_mask"] = TensorSpec(dst.shape, DType.U8, layout)
        return outputs

    @property
    def constants(self) -> tuple[str, ...]:
        return self.whole.constants

    @property
    def operations(self) -> int:
        return self.whole.operations

    @property
    def text(self) -> str:
        return self.whole.text

    @cached_property
    def key(self) -> str:
        whole = self.whole.canonical()
        given = whole.attributes
        dropout = given.dropout and Dropout(0.5, 0, 0, given.dropout.tag)
        seed = given.rounding_seed and 0
        return replace(whole, attributes=replace(given, dropout=dropout, rounding_seed=seed)).text

    def in_place_weights(self) -> Self:
        return replace(self, whole=self.whole.in_place_weights())
