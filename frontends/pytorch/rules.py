"""The tables of rules for ATen's operations. A rule takes a graph, then the arguments."""

from collections.abc import Callable
from typing import TypeVar

import torch

from tilewright.frontends.graph.tensor import Tensor
from tilewright.problems.errors import UnsupportedError

aten = torch.ops.aten
Rule = Callable[..., Tensor]
_R = TypeVar("_R", bound=Rule)

LARGEST = torch.finfo(torch.float32).max

LAYERS: dict[object, Rule] = {}
"""What is worth a call of ours."""
POINTWISE: dict[object, Rule] = {}
"""What is worth taking only beside a layer."""
FREE: dict[object, Rule] = {}
"""What costs nothing within a graph, and is repeated in each that needs it."""
OTHERS: dict[object, Rule] = {}
"""What a whole model needs, and the back end leaves to PyTorch."""
SEVERAL: set[object] = set()
"""Users' operators, each of whose results a graph has."""


def rule(kind: dict[object, Rule], *targets: object) -> Callable[[_R], _R]:
    def register(rule: _R) -> _R:
        kind.update(dict.fromkeys(targets, rule))
        return rule

    return register


def require(condition: object, what: str) -> None:
    if not condition:
        raise UnsupportedError(f"{what} is not supported")
