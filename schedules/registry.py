"""Targets, machines, and each schedule's knobs."""

from collections.abc import Mapping

from tilewright.problems.custom import Custom
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.integer_sums import refuse_overflow
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config, Value
from tilewright.schedules import stock
from tilewright.schedules.composite import _spaces as chained
from tilewright.schedules.composite.models import model_of
from tilewright.schedules.cpu import _spaces as cpu
from tilewright.schedules.cuda import _spaces as cuda
from tilewright.schedules.cuda.problems import on_gpu
from tilewright.schedules.registry import mirror_of
from tilewright.schedules.space import Space
from tilewright.targets.machine import Machine


def for_target(problem: Problem, target: object) -> Problem:
    """The problem that kernels and records of a target, or of one by that name, are for."""
    return on_gpu(problem) if str(target).lower().startswith("cuda") else problem


def spaces_for(problem: Problem, machine: Machine) -> list[Space]:
    """The space of every schedule that takes the problem. The first gives the default config.

    A problem that has a mirror or a model has the spaces of that.
    """
    if isinstance(problem, Custom):
        return [stock.space_for(problem, machine)]
    refuse_overflow(problem)
    if mirror := mirror_of(problem, machine):
        problem = mirror.problem
    problem = model_of(problem, machine) or problem
    spaces, reasons = [], []
    for kind in (*(cuda.SPACES if machine.target.is_gpu else cpu.SPACES), *chained.SPACES):
        if problem.driver in kind.drivers:
            try:
                spaces.append(kind(problem, machine))
            except UnsupportedError as reason:
                reasons.append(str(reason))
    if not spaces:
        why = "; ".join(dict.fromkeys(reasons))
        raise UnsupportedError(why or f"no schedule for {problem.driver} on {machine.target}")
    return sorted(spaces, key=lambda space: not space.leads())


def default_config(problem: Problem, machine: Machine) -> Config:
    return spaces_for(problem, machine)[0].default()


def space_of(problem: Problem, machine: Machine, config: Mapping[str, Value]) -> Space:
    """The space that a config names."""
    spaces = {space.name: space for space in spaces_for(problem, machine)}
    name = str(config.get("schedule"))
    if name not in spaces:
        raise UnsupportedError(f"schedule {name} does not take {problem}; use {', '.join(spaces)}")
    return spaces[name]
