"""Moved to `reference/`."""

from tilewright.kernels.reference.pieces import Box, shape_of

__all__ = ["Box", "shape_of"]
