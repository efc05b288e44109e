"""Hand-written schedules, and the one way from a problem and a config to object code."""

from importlib import import_module

from tilewright import kernels
from tilewright.deploy.image import Image
from tilewright.dsl.program import Program
from tilewright.problems.problem import Problem
from tilewright.schedules.mirrored import Mirrored
from tilewright.schedules.written import Schedule
from tilewright.spaces import space_of
from tilewright.spaces.chained import SPACES as CHAINED
from tilewright.spaces.machine import Machine
from tilewright.spaces.mirrors import mirror_of
from tilewright.spaces.models import model_of
from tilewright.spaces.space import Config


def schedule(problem: Problem, machine: Machine, config: Config) -> Program:
    """Apply the schedule that the config names: `schedule` in the module of that name."""
    space = space_of(problem, machine, config)
    program: Program
    if model := model_of(problem, machine):
        inner = import_module(f"{__name__}.chained").part(model, machine, config)
        module = import_module(f"{__name__}.chained.{problem.driver}")
        program = module.schedule(problem, machine, inner)
    elif isinstance(space, CHAINED):
        program = import_module(f"{__name__}.chained.{space.name}").schedule(space, config)
    elif isinstance(space, Schedule):
        program = space.program(kernels.declare(problem), config)
    else:
        family = "cuda" if machine.target.is_gpu else "cpu"
        module = import_module(f"{__name__}.{family}.{space.name}")
        program = module.schedule(kernels.declare(space.problem), space, config)
    mirror = mirror_of(problem, machine)
    return Mirrored(program, problem, mirror.names) if mirror else program


def build(problem: Problem, machine: Machine, config: Config, prefix: str = "kernel") -> Image:
    """Compile one config. Every symbol of the object code starts with `prefix`."""
    return schedule(problem, machine, config).compile(config, prefix)
