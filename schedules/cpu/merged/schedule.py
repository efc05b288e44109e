"""Direct convolution with a line of taps as one run. Only its space differs from `conv`."""

from tilewright.schedules.cpu.conv.schedule import plan

__all__ = ["plan"]
