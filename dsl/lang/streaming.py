"""Rows, windows and elementwise work: their patterns, and steps that stream through memory."""

from tilewright.dsl.cpu.stream.passes import STORED_TYPES
from tilewright.dsl.cpu.stream.sweep import Assignment
from tilewright.dsl.cpu.stream.walk import step_of

__all__ = ["STORED_TYPES", "Assignment", "step_of"]
