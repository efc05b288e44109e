"""Keeping the tuner from schedules that are many times slower than one that also applies."""

from contextlib import suppress

from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.schedules.space import Space
from tilewright.targets.machine import Machine

_LATENCY_BOUND = 1 << 24  # operations, below which any schedule may win


def taken_by(problem: Problem, machine: Machine, rival: type[Space]) -> Space | None:
    """The rival's space for the problem, unless it refuses that."""
    with suppress(UnsupportedError):
        return rival(problem, machine) if problem.driver in rival.drivers else None
    return None


def yield_to(space: Space, *rivals: str) -> None:
    """Leave a large contraction to any of the schedules of those names that takes it."""
    space.rivals += rivals if space.problem.operations > _LATENCY_BOUND else ()
