"""What to compute, as frozen data, and its text."""

from tilewright.problems.parser import parse
from tilewright.problems.problem import Problem
from tilewright.problems.workload import Entry, Skipped, Workload, read_workload

__all__ = ["Entry", "Problem", "Skipped", "Workload", "parse", "read_workload"]
