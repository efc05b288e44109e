"""PyTorch's side of Tilewright. `torch.compile` finds the back end by its name."""

from tilewright.frontends.pytorch.autograd import attention, conv, matmul
from tilewright.frontends.pytorch.backend import backend
from tilewright.frontends.pytorch.report import explain

__all__ = ["attention", "backend", "conv", "explain", "matmul"]
