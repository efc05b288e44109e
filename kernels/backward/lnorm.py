"""The gradients of layer normalization."""

from tilewright.kernels.backward.normalization import declare, reference

__all__ = ["declare", "reference"]
