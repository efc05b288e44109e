"""A config's features, from the program that its schedule makes. Nothing is compiled."""

import math

from tilewright.deploy.database.records import Objective
from tilewright.dsl.cpu.lowering import trimmed
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.cpu.regions import Loop
from tilewright.dsl.cpu.storage import Storage
from tilewright.dsl.cpu.vectorize import vectorize
from tilewright.dsl.cuda.program import CudaProgram
from tilewright.dsl.expr import variable
from tilewright.problems import Problem, ranges
from tilewright.problems.errors import TilewrightError
from tilewright.runtime.config import Config
from tilewright.schedules import compiler
from tilewright.schedules.mirrored import Mirrored
from tilewright.targets.machine import Machine
from tilewright.tuner.measure.roofline import footprint
from tilewright.tuner.model import cpu, cuda
from tilewright.tuner.model.correction import Features
from tilewright.tuner.model.cpu_counts import RegionCounts


def describe(
    problem: Problem, machine: Machine, config: Config, objective: Objective
) -> Features | None:
    """None for a composite kernel. A config that its schedule refuses takes infinitely long.

    A part of a range is described as the fixed problem at its sample point.
    """
    try:
        program = compiler.schedule(ranges.sampled(problem), machine, config)
    except TilewrightError:
        return None if problem.ranges else {"cycles": math.inf}
    program = program.program if isinstance(program, Mirrored) else program
    if isinstance(program, CpuProgram):
        between = math.inf if objective.cold_cache else objective.footprint or 0
        return cpu.features([_counts(each, program) for each in program.run], machine, between)
    if isinstance(program, CudaProgram):
        return cuda.features(program.run, machine, footprint(problem))
    return None


def _counts(region: Plan | Loop, program: CpuProgram) -> RegionCounts:
    part, parts, target = variable("part"), variable("parts"), program.target
    body, tasks = trimmed(region, Storage(program.memory), part, parts)
    threads = min(region.threads, tasks or region.threads)
    return RegionCounts(vectorize(body, target.lanes), part, parts, threads, target.vector_bits)
