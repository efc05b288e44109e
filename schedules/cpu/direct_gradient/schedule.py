"""The gradient of weights with src broadcast where it lies. Only its space is its own."""

from tilewright.schedules.cpu.depthwise_gradient.schedule import plan

__all__ = ["plan"]
