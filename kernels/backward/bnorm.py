"""The gradients of batch normalization."""

from tilewright.kernels.backward.normalization import declare, reference
from tilewright.kernels.parameters import examples

__all__ = ["declare", "examples", "reference"]
