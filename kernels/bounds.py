"""Moved to `reference/`."""

from tilewright.kernels.reference.bounds import Array, Bounds

__all__ = ["Array", "Bounds"]
