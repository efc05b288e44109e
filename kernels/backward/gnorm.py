"""The gradients of group normalization."""

from tilewright.kernels.backward.normalization import declare, reference

__all__ = ["declare", "reference"]
