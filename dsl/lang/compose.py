"""Kernels that call other kernels."""

from tilewright.dsl.compose.composite import Call, CompositeKernel, Each, Switch, least, most
from tilewright.dsl.compose.views import Slice, View
from tilewright.dsl.patterns.grouped import one_group
from tilewright.dsl.program import Program
from tilewright.problems.places import Formula

__all__ = [
    "Call",
    "CompositeKernel",
    "Each",
    "Formula",
    "Program",
    "Slice",
    "Switch",
    "View",
    "least",
    "most",
    "one_group",
]
