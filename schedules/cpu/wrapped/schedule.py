"""Direct convolution whose tiles go on from line to line. Only its space differs from `conv`."""

from tilewright.schedules.cpu.conv.schedule import plan

__all__ = ["plan"]
