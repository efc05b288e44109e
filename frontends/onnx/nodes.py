"""One node of an ONNX graph, as the rule for its operator sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tilewright.frontends.graph.builder import Graph
from tilewright.frontends.graph.tensor import Tensor
from tilewright.frontends.model.assembly import Array
from tilewright.problems.errors import InputError, UnsupportedError

Value: TypeAlias = Tensor | Array
"""An array is known at import. One of objects holds integers, of which some are sizes."""
Rule: TypeAlias = Callable[[Graph, "Node"], Value | Sequence[Value | None]]
_R = TypeVar("_R", bound=Rule)

RULES: dict[str, Rule] = {}
"""By operator, with its domain first unless that is the standard one."""


@dataclass(frozen=True)
class Node:
    """`inputs` has None for one that is left out. `as_tensor` gives the one at a position.

    `as_weight` makes an argument of an array, so kernels that differ only in that are one.
    """

    opset: int
    inputs: Sequence[Value | None]
    attributes: Mapping[str, Any]
    outputs: Sequence[str]
    as_tensor: Callable[[int], Tensor]
    as_weight: Callable[[Array], Tensor]
    asked: set[str] = field(default_factory=set)
    """The attributes that the rule has looked at."""

    def has(self, position: int) -> bool:
        value = self.inputs[position] if position < len(self.inputs) else None
        return value is not None and 0 not in value.shape

    def __getitem__(self, position: int) -> Tensor:
        if not self.has(position):
            raise UnsupportedError(f"input {position} is missing or empty")
        return self.as_tensor(position)

    def optional(self, position: int) -> Tensor | None:
        return self[position] if self.has(position) else None

    @property
    def tensors(self) -> list[Tensor]:
        """All that are not empty."""
        return [self[i] for i in range(len(self.inputs)) if self.has(i)]

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute, which is required unless it has a default."""
        self.asked.add(name)
        if default is None and name not in self.attributes:
            raise InputError(f"the attribute {name} is missing")
        return self.attributes.get(name, default)

    def known(self, position: int, attribute: str = "") -> list[Any]:
        """The elements of an input, or of the attribute that it was in an earlier opset."""
        if attribute in self.attributes:
            return list(np.ravel(self.get(attribute)).tolist())
        if not self.has(position):
            return []
        if isinstance(value := self.inputs[position], np.ndarray):
            return list(value.ravel().tolist())
        raise UnsupportedError(f"input {position} must follow from shapes and constants, not data")


def rule(*operators: str) -> Callable[[_R], _R]:
    def register(function: _R) -> _R:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register


def require(condition: object, what: str) -> None:
    if not condition:
        raise UnsupportedError(f"{what} is not supported")
