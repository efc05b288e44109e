"""Schedules that users write: a space and its steps in one class."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar

from tilewright import kernels
from tilewright.dsl.lang import Declaration, Plan, Program
from tilewright.kernels import custom
from tilewright.problems.custom import Custom, blaming
from tilewright.problems.errors import InputError, TilewrightError
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config, Value
from tilewright.schedules.space import Knob, Space, revised
from tilewright.targets.backend import CPU, DEVICE_BACKENDS
from tilewright.targets.machine import Machine

_TAKEN = ("schedule", "problem", "machine")


class Schedule(Space):
    """Derive from it: declare knobs, and write `plan`. `self.problem` and `self.machine` are set.

    `backend` says what it is for, and so what `loops` is: "cpu" for `lang.Loops`, "cuda" for
    `lang.cuda.Loops`, or "opencl" for `lang.opencl.Loops`. Records and cached code follow the steps
    that `plan` takes, so an edit makes them stale.
    """

    name = "written"
    version = 1
    backend: ClassVar[str] = "cpu"

    def __init_subclass__(cls) -> None:
        if cls.backend not in (known := (CPU.name, *DEVICE_BACKENDS)):
            raise InputError(
                f"the backend of {cls.__name__} is {cls.backend!r}; use {', '.join(known)}"
            )
        own = {name: knob for name, knob in vars(cls).items() if isinstance(knob, Knob)}
        for name, knob in own.items():
            if hasattr(Schedule, name) or hasattr(Config, name) or name in _TAKEN:
                raise InputError(
                    f"{name} cannot name a knob of {cls.__name__}; choose another name"
                )
            setattr(cls, name, _explained(name, knob))
        super().__init_subclass__()

    @abstractmethod
    def plan(self, loops: Any, c: Config) -> Plan | None:
        """Take the steps for one config. On a CPU, return the last plan that `loops` gave."""

    def default(self) -> Config:
        """The first value of each knob."""
        return self.nearest({})

    def version_of(self, config: Config) -> int:
        try:
            steps = self._planned(declaration_for(self.problem, self.machine), config).steps()
        except TilewrightError as refusal:
            steps = [str(refusal)]
        return revised(self.version, steps, getattr(self.problem, "intrinsics", ()))

    def program(self, declaration: Declaration, c: Config) -> Program:
        loops = self._planned(declaration, c)
        with blaming(self.plan, TilewrightError):
            program: Program = loops.program()
            for plan in getattr(program, "plans", ()):
                plan.module  # noqa: B018 - it applies the last steps, which may be refused
        return program

    def _planned(self, declaration: Declaration, c: Config) -> Any:
        backend = self.machine.target.backend
        loops = backend.builder(declaration, self.machine, c)
        loops.checked = True
        with blaming(self.plan, TilewrightError):
            if not isinstance(self.plan(loops, c), Plan) and not loops.run:
                raise InputError(
                    "plan() must make a launch, as by loops.launch()"
                    if backend.on_device
                    else "plan() must return what loops.plan() gave it"
                )
        return loops


def declaration_for(problem: Problem, machine: Machine) -> Declaration:
    """A user's intrinsics are for CPUs, so on a device they stand for their meaning."""
    if isinstance(problem, Custom) and machine.target.backend.on_device:
        return custom.declare(problem, plain=True)
    return kernels.declare(problem)


def _explained(name: str, knob: Knob[Value]) -> Knob[Value]:
    def values(space: Space, c: Config) -> Iterable[Value]:
        with blaming(knob.values):
            given = knob.values(space, c)
            offered = (
                list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
            )
            if not offered or not all(isinstance(value, Value) for value in offered):
                raise InputError(
                    f"the knob {name} must give a list of integers or strings, not {given!r}"
                )
            return offered

    return replace(knob, values=values)
