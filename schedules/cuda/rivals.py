"""Keeping the tuner from schedules that are many times slower than one that also applies."""

from contextlib import suppress

from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.schedules.space import Space
from tilewright.targets.machine import Machine

_LATENCY_BOUND = 1 << 24  # operations, below which any schedule may win


def yield_to(problem: Problem, machine: Machine, *rivals: type[Space]) -> None:
    """Refuse a large contraction that one of the rivals takes."""
    for rival in rivals if problem.operations > _LATENCY_BOUND else ():
        space = None
        with suppress(UnsupportedError):
            space = rival(problem, machine) if problem.driver in rival.drivers else None
        if space:
            raise UnsupportedError(f"{space.name} is far faster")
