"""What to compute, as frozen data, and its text."""

from tilewright.problems.parser import parse
from tilewright.problems.problem import Problem

__all__ = ["Problem", "parse"]
