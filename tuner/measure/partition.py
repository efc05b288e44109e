"""How evenly a CPU kernel's threads share its work, counted without compiling or running it."""

from dataclasses import dataclass, replace

import numpy as np

from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.cpu.work import Counts, RegionWork
from tilewright.dsl.lang import Call, Declaration, Each, Program, Switch
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.runtime.module import CompiledModule, ParallelRegion, Routine
from tilewright.schedules import compiler
from tilewright.schedules.composite.composer import Composer, Scheduler
from tilewright.schedules.composite.models import model_of
from tilewright.schedules.mirrored import Mirrored
from tilewright.schedules.registry import default_config, space_of
from tilewright.targets.backend import Lazy
from tilewright.targets.machine import Machine


@dataclass(frozen=True)
class Partition:
    """For each parallel region of a call, the work of each of the `threads` that have any."""

    threads: int
    regions: list[Counts]

    @property
    def busiest(self) -> float:
        """A barrier ends each region, so every one lasts as long as its own busiest thread."""
        return float(sum(region.max() for region in self.regions))

    @property
    def total(self) -> float:
        return float(sum(region.sum() for region in self.regions))

    @property
    def imbalance(self) -> float:
        """The busiest over the mean of all the machine's threads, idle ones included."""
        return self.busiest * self.threads / self.total if self.total else 1.0


def partition(problem: Problem, machine: Machine, config: Config | None = None) -> Partition:
    """That of a config, by default the untuned one."""
    if problem.ranges or problem.driver == "grouped" or machine.target.backend.on_device:
        raise UnsupportedError(f"work is counted only on a CPU, and for fixed sizes: {problem}")
    program = _program(problem, machine, config or default_config(problem, machine))
    return Partition(machine.threads, _regions(program, machine.threads))


def _program(
    problem: Problem, machine: Machine, config: Config, declared: Declaration | None = None
) -> Program:
    space, model = space_of(problem, machine, config), model_of(problem, machine)
    if not model and ".composite." not in space.__module__:
        program = compiler.schedule(problem, machine, config, declared)
        return program.program if isinstance(program, Mirrored) else program
    kernel = _Uncompiled(problem, machine, compiler.schedule)
    plan = Lazy(f"schedules.composite.{problem.driver if model else space.name}.schedule:plan")
    plan(space, kernel, config)
    return kernel


def _regions(program: Program, threads: int) -> list[Counts]:
    if isinstance(program, _Uncompiled):
        return [region for step in program.run for region in program.regions(step, threads)]
    assert isinstance(program, CpuProgram)
    regions = (RegionWork(each, program.memory, program.target) for each in program.run)
    return [region.of(min(threads, region.threads)) for region in regions]


@dataclass(frozen=True)
class _Scheduled(CompiledModule):
    program: Program | None = None


class _Uncompiled(Composer):
    """A composite kernel whose modules have their programs in place of code."""

    def __init__(self, problem: Problem, machine: Machine, schedule: Scheduler) -> None:
        super().__init__(problem, machine, schedule)
        self._counted: dict[tuple[int, bool, int], list[Counts]] = {}

    def build(
        self,
        problem: Problem,
        config: Config | None = None,
        declared: Declaration | None = None,
        alone: bool = False,
    ) -> CompiledModule:
        machine = replace(self.machine, threads=1) if alone else self.machine
        config = config or default_config(problem, machine)
        program = _program(problem, machine, config, declared)
        empty = Routine((), (ParallelRegion("", 1),))
        pack = empty if getattr(program, "pack", None) else None
        return _Scheduled(problem, machine.target, config, "", b"", empty, pack, 0, program)

    def regions(self, step: Call | Each | Switch, threads: int) -> list[Counts]:
        if isinstance(step, Each):
            assert isinstance(step.steps, int)
            body = sum(each.sum() for inner in step.body for each in self.regions(inner, 1))
            parts = min(threads, step.threads)
            return [np.diff(step.steps * np.arange(parts + 1) // parts) * float(body)]
        assert isinstance(step, Call) and isinstance(step.module, _Scheduled)
        program = step.module.program
        assert program is not None
        if (key := (id(program), step.packs, threads)) not in self._counted:
            if step.packs:
                assert isinstance(program, CpuProgram)
                program = replace(program, run=program.pack)
            self._counted[key] = _regions(program, threads)
        return self._counted[key]
