"""PyTorch's side of Tilewright. `torch.compile` finds the back end by its name."""

from collections.abc import Callable
from typing import Any

from tilewright.frontends.pytorch.autograd import attention, conv, matmul
from tilewright.frontends.pytorch.backend import backend
from tilewright.frontends.pytorch.report import explain

__all__ = ["attention", "backend", "conv", "explain", "matmul", "register"]


def register(operator: Any, **options: object) -> Callable[..., Any]:
    """A `lang.operator` as a function of PyTorch tensors, which calls `torch.ops.tilewright.NAME`.

    It gives one tensor, or a tuple of several, and has a derived gradient. `options` are those of
    the back end, such as `db`, and hold wherever the operator runs outside that back end's regions.
    """
    from tilewright.frontends.pytorch.library import registered  # It imports TVM.

    return registered(operator, options)
