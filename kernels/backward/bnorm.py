"""The gradients of batch normalization."""

from tilewright.kernels.backward.normalization import declare, reference

__all__ = ["declare", "reference"]
