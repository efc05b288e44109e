"""The one way from a problem and a config to object code."""

from importlib import import_module

from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.program import Program
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.runtime.module import CompiledModule
from tilewright.schedules.composite.models import model_of
from tilewright.schedules.mirrored import Mirrored, as_forward
from tilewright.schedules.registry import mirror_of, space_of
from tilewright.schedules.written import Schedule, declaration_for
from tilewright.targets.machine import Machine


def schedule(
    problem: Problem, machine: Machine, config: Config, declared: Declaration | None = None
) -> Program:
    """Apply the schedule that the config names: `schedule` in the module of that name.

    A schedule that is no chain may be given what is `declared` in place of the problem's own.
    """
    space = space_of(problem, machine, config)
    program: Program
    if model := model_of(problem, machine):
        module = import_module(f"{__package__}.composite.{problem.driver}.schedule")
        program = module.schedule(problem, model, machine, config)
    elif ".composite." in space.__module__:
        program = import_module(f"{__package__}.composite.{space.name}.schedule").schedule(
            space, config
        )
    elif isinstance(space, Schedule):
        program = space.program(declared or declaration_for(problem, machine), config)
    else:
        backend = machine.target.backend
        module = import_module(f"{__package__}.{backend.name}.{space.name}.schedule")
        declared = declared or declaration_for(problem, machine)
        mirror = mirror_of(problem, machine)
        declared = as_forward(declared, mirror.problem) if mirror else declared
        if hasattr(module, "schedule"):
            program = module.schedule(declared, space, config)
        else:
            module.plan(space, loops := backend.builder(declared, machine, config), config)
            program = loops.program()
        program = Mirrored(program, problem, mirror.names) if mirror else program
    return program


def build(
    problem: Problem, machine: Machine, config: Config, prefix: str = "kernel"
) -> CompiledModule:
    """Compile one config. Every symbol of the object code starts with `prefix`."""
    return schedule(problem, machine, config).compile(config, prefix)
