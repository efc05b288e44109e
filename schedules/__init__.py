"""Hand-written schedules, and the one way from a problem and a config to object code."""

from importlib import import_module

from tilewright import kernels
from tilewright.deploy.image import Image
from tilewright.dsl.declaration import Declaration
from tilewright.dsl.program import Program
from tilewright.problems.problem import Problem
from tilewright.schedules.mirrored import Mirrored, as_forward
from tilewright.schedules.written import Schedule
from tilewright.spaces import space_of
from tilewright.spaces.chained import SPACES as CHAINED
from tilewright.spaces.machine import Machine
from tilewright.spaces.mirrors import mirror_of
from tilewright.spaces.models import model_of
from tilewright.spaces.space import Config


def schedule(
    problem: Problem, machine: Machine, config: Config, declared: Declaration | None = None
) -> Program:
    """Apply the schedule that the config names: `schedule` in the module of that name.

    A schedule that is no chain may be given what is `declared` in place of the problem's own.
    """
    space = space_of(problem, machine, config)
    program: Program
    if model := model_of(problem, machine):
        module = import_module(f"{__name__}.chained.{problem.driver}")
        program = module.schedule(problem, model, machine, config)
    elif isinstance(space, CHAINED):
        program = import_module(f"{__name__}.chained.{space.name}").schedule(space, config)
    elif isinstance(space, Schedule):
        program = space.program(declared or kernels.declare(problem), config)
    else:
        family = "cuda" if machine.target.is_gpu else "cpu"
        module = import_module(f"{__name__}.{family}.{space.name}")
        declared = declared or kernels.declare(problem)
        if not (mirror := mirror_of(problem, machine)):
            program = module.schedule(declared, space, config)
        else:
            forward = module.schedule(as_forward(declared, mirror.problem), space, config)
            program = Mirrored(forward, problem, mirror.names)
    return program


def build(problem: Problem, machine: Machine, config: Config, prefix: str = "kernel") -> Image:
    """Compile one config. Every symbol of the object code starts with `prefix`."""
    return schedule(problem, machine, config).compile(config, prefix)
