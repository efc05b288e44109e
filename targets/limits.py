"""Limits on reductions, which spaces share with the steps."""

from tilewright.problems.drivers.normalization import Normalization
from tilewright.problems.problem import Problem

MOST_COLUMNS = 2048
"""The most accumulators that lie side by side in L1."""


def longest_sum(problem: Problem, lanes: int) -> int:
    """The most terms that some lanes add up in a row; beyond that, small ones would be lost.

    The squares of a variance can all round the same way, so a single lane takes fewer of those.
    """
    return 128 if lanes == 1 and isinstance(problem, Normalization) else 2048 * lanes
