"""The one way from a problem and a config to object code."""

from contextlib import nullcontext

from tilewright.dsl.lang import Declaration, Program
from tilewright.problems.mirrors import mirror
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.runtime.module import CompiledModule
from tilewright.schedules.composite.composer import Composer
from tilewright.schedules.composite.models import model_of
from tilewright.schedules.mirrored import Mirrored
from tilewright.schedules.registry import space_of
from tilewright.schedules.written import Schedule, declaration_for
from tilewright.targets.backend import Lazy
from tilewright.targets.machine import Machine


def schedule(
    problem: Problem, machine: Machine, config: Config, declared: Declaration | None = None
) -> Program:
    """Call the `plan` of the schedule that the config names, with its back end's builder.

    A schedule that is not composite may be given what is `declared` in place of the problem's own.
    """
    space, backend = space_of(problem, machine, config), machine.target.backend
    if (model := model_of(problem, machine)) or space.family == "composite":
        kernel = Composer(problem, machine, schedule)
        _plan("composite", problem.driver if model else space.name)(space, kernel, config)
        return kernel
    declared = declared or declaration_for(problem, machine)
    if isinstance(space, Schedule):
        return space.program(declared, config)
    loops = backend.builder(declared, machine, config)
    with loops.embedded() if space.is_embedded else nullcontext():
        _plan(space.family or backend.name, space.name)(space, loops, config)
    program: Program = loops.program()
    return Mirrored(program, problem, found.names) if (found := mirror(problem)) else program


def _plan(family: str, name: str) -> Lazy:
    return Lazy(f"schedules.{family}.{name}.schedule:plan")


def build(
    problem: Problem, machine: Machine, config: Config, prefix: str = "kernel"
) -> CompiledModule:
    """Compile one config. Every symbol of the object code starts with `prefix`."""
    return schedule(problem, machine, config).compile(config, prefix)
