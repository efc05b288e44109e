"""Rows, windows and elementwise work: their patterns, and steps that stream through memory."""

from tilewright.dsl.cpu.stream.assignment import Assignment
from tilewright.dsl.cpu.stream.nest import LoopNest, Tiling
from tilewright.dsl.cpu.stream.tiles import peel_borders, prefetch_next_tile, settled
from tilewright.dsl.expr import operations_in
from tilewright.dsl.expr.indices import step_of
from tilewright.dsl.patterns.rows import Rows, RowValue
from tilewright.dsl.patterns.window import Window

__all__ = [
    "Assignment",
    "LoopNest",
    "RowValue",
    "Rows",
    "Tiling",
    "Window",
    "operations_in",
    "peel_borders",
    "prefetch_next_tile",
    "settled",
    "step_of",
]
