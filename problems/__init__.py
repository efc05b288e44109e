"""What to compute, as frozen data, and its text.

Names load on first use: a bundle needs only `errors`, and must not wait for the drivers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilewright.problems.parser import parse
    from tilewright.problems.problem import Problem
    from tilewright.problems.workload import Entry, Skipped, Workload, read_workload

__all__ = ["Entry", "Problem", "Skipped", "Workload", "parse", "read_workload"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = {"parse": "parser", "Problem": "problem"}.get(name, "workload")
    return getattr(import_module(f"{__name__}.{home}"), name)
