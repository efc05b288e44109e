"""Schedules that users write: a space and its steps in one class."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace

from tilewright import kernels
from tilewright.dsl.cpu.legality import CheckedPlan
from tilewright.dsl.cpu.loops import Loops
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.expr.declaration import Declaration
from tilewright.problems.custom import blaming
from tilewright.problems.errors import InputError, TilewrightError
from tilewright.runtime.config import Config, Value
from tilewright.schedules.space import Knob, Space, revised

_TAKEN = ("schedule", "problem", "machine")


class Schedule(Space):
    """Derive from it: declare knobs, and write `plan`. `self.problem` and `self.machine` are set.

    Records and cached code follow the steps that `plan` takes, so an edit makes them stale.
    """

    name = "written"
    version = 1

    def __init_subclass__(cls) -> None:
        own = {name: knob for name, knob in vars(cls).items() if isinstance(knob, Knob)}
        for name, knob in own.items():
            if hasattr(Schedule, name) or hasattr(Config, name) or name in _TAKEN:
                raise InputError(
                    f"{name} cannot name a knob of {cls.__name__}; choose another name"
                )
            setattr(cls, name, _explained(name, knob))
        super().__init_subclass__()

    @abstractmethod
    def plan(self, loops: Loops, c: Config) -> Plan: ...

    def default(self) -> Config:
        """The first value of each knob."""
        return self.nearest({})

    def version_of(self, config: Config) -> int:
        try:
            steps = self._planned(kernels.declare(self.problem), config).steps()
        except TilewrightError as refusal:
            steps = [str(refusal)]
        return revised(self.version, steps, getattr(self.problem, "intrinsics", ()))

    def program(self, declaration: Declaration, c: Config) -> CpuProgram:
        loops = self._planned(declaration, c)
        with blaming(self.plan, TilewrightError):
            program = loops.program()
            for plan in program.plans:
                plan.module  # noqa: B018 - it applies the last steps, which may be refused
        return program

    def _planned(self, declaration: Declaration, c: Config) -> Loops:
        loops = Loops(declaration, self.machine, c, CheckedPlan)
        with blaming(self.plan, TilewrightError):
            if not isinstance(self.plan(loops, c), Plan):
                raise InputError("plan() must return what loops.plan() gave it")
        return loops


def _explained(name: str, knob: Knob) -> Knob:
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
