"""Backward propagation: a forward problem, and which of its gradients are wanted."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, Self, TypeVar

from tilewright.problems.attributes import Attributes
from tilewright.problems.errors import ConflictError, UnsupportedError
from tilewright.problems.primitive import BOTH, DATA, WEIGHTS, Primitive
from tilewright.problems.problem import Problem
from tilewright.problems.tensor import TensorSpec

P = TypeVar("P", bound=Primitive, covariant=True)

_DATA = ("src", "src1", "query", "key", "value")
_PARAMETERS = ("wei", "bia", "scale", "shift")
_WANTED = {DATA: _DATA, WEIGHTS: _PARAMETERS, BOTH: (*_DATA, *_PARAMETERS)}


@dataclass(frozen=True)
class Gradient(Problem, Generic[P]):
    """From `diff_dst` to `diff_<name>` of some operands, each with its operand's type and layout.

    The other inputs are tensors of the forward problem. None of them holds an index, so whatever
    their values, a kernel stays within its arguments.
    """

    forward: P
    direction: str

    @staticmethod
    def of(forward: Primitive, direction: str) -> "Gradient[Primitive]":
        given = forward.attributes
        if given.post_ops or given.scales or given.zero_points:
            raise ConflictError(f"--dir={direction} takes no post-ops, scales or zero points")
        dropout = given.dropout if forward.driver == "sdpa" else None
        if given != Attributes(fpmath=given.fpmath, acc_mode=given.acc_mode, dropout=dropout):
            raise UnsupportedError(
                f"backward propagation ({direction}) takes only --attr-fpmath and --attr-acc-mode"
            )
        if direction == BOTH and not forward.operands.keys() & _PARAMETERS:
            direction = DATA
        gradient = Gradient(
            forward, direction, attributes=given, inplace=forward.inplace, name=forward.name
        )
        for name, spec in {**gradient.inputs, **gradient.outputs}.items():
            discrete = spec.type.is_integer or spec.type.bits < 8
            if discrete and forward.driver != "shuffle" and not name.startswith("dropout"):
                raise ConflictError(f"--dir={direction} needs a float {name}, not {spec.type}")
        return gradient

    @property
    def driver(self) -> str:  # type: ignore[override]
        """Its own name, so that no forward schedule or record is taken for it."""
        return f"backward.{self.forward.driver}"

    @cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        tensors = {**self.forward.operands, **self.forward.outputs}
        saved = (name for name in self.forward.saved(self.direction) if name in tensors)
        inputs = {"diff_dst": self.forward.dst, **{name: tensors[name] for name in saved}}
        return inputs | self.forward.runtime_parameters

    @cached_property
    def outputs(self) -> Mapping[str, TensorSpec]:
        operands = self.forward.operands
        return {f"diff_{n}": operands[n] for n in _WANTED[self.direction] if n in operands}

    @property
    def constants(self) -> tuple[str, ...]:
        return tuple(name for name in self.forward.constants if name in self.inputs)

    @property
    def revision(self) -> int:
        return self.forward.revision

    @property
    def operations(self) -> int:
        return self.forward.backward_operations

    @cached_property
    def text(self) -> str:
        implied = {"weights": ""} if self.direction == WEIGHTS else {}
        return self.forward.text_with({"dir": self.direction, **implied})

    @cached_property
    def key(self) -> str:
        return replace(self, forward=self.forward.canonical()).text

    def in_place_weights(self) -> Self:
        return replace(self, forward=self.forward.in_place_weights())
