"""Schedules that users write, for an output that reads at most one reduction, at its own place."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tilewright import kernels
from tilewright.dsl.cpu.dims import Axis, Dim
from tilewright.dsl.cpu.legality import CheckedDim, CheckedPlan
from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.cpu.stages import Stage, Stages
from tilewright.dsl.expr import (
    Expr,
    Tensor,
    element,
    inline,
    is_reduction,
    map_reads,
    shape_of,
    substitute,
)
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.expr.reductions import extents_of, reducer_of
from tilewright.problems.custom import blaming
from tilewright.problems.errors import InputError, TilewrightError, UnsupportedError
from tilewright.runtime.config import Config, Value
from tilewright.schedules.space import Knob, Space, revised

_TAKEN = ("schedule", "problem", "machine")


class Loops:
    """The output's `dims`, and those that are `reduced`. Split them, then place the two stages."""

    def __init__(self, declaration: Declaration) -> None:
        (self._name, self._output), *others = declaration.outputs.items()
        self._sums = list(filter(is_reduction, declaration.tensors()))
        if others or len(self._sums) > 1:
            names = ", ".join([*declaration.outputs, *(tensor.name for tensor in self._sums)])
            raise UnsupportedError(
                f"a written schedule has one output and one reduction, not {names}"
            )
        self.dims = [CheckedDim(f"i{d}", size) for d, size in enumerate(shape_of(self._output))]
        self._at = [dim.index for dim in self.dims]
        extents = extents_of(self._sums[0].op.body[0]) if self._sums else {}
        self._reduced = {
            var: CheckedDim(f"k{d}", size) for d, (var, size) in enumerate(extents.items())
        }
        self.reduced = list(self._reduced.values())
        self._nest = Stages(Memory(declaration.problem))

    def total(self, *axes: Axis) -> Stage:
        """The reduction, in loops over these axes, outermost first."""
        if not self._sums or shape_of(self._sums[0]) != shape_of(self._output):
            raise UnsupportedError(f"{self._name} reads no reduction of its own shape")
        if self._nest.stages:
            raise UnsupportedError("call total() once, before result()")
        _require_whole("total", axes, [*self.dims, *self.reduced])
        reduction = element(self._sums[0], self._at)
        summed = dict(zip(extents_of(reduction), (dim.index for dim in self.reduced), strict=True))
        term = substitute(inline(reduction.source[0]), summed)
        over = [axis for axis in axes if axis.dim in self.reduced]
        return self._nest.reduction("total", axes, over, term, reducer_of(reduction))

    def result(self, *axes: Axis) -> Stage:
        """The output, in loops over the axes that `total` has for `dims`."""
        if any(stage.name == "result" for stage in self._nest.stages):
            raise UnsupportedError("call result() once")
        _require_whole("result", axes, self.dims)

        def staged(tensor: Tensor, at: list[Expr]) -> Expr | None:
            if not is_reduction(tensor):
                return None
            if list(map(str, at)) != list(map(str, self._at)):
                raise UnsupportedError(f"{self._name} must read {tensor.name} at its own place")
            if not self._nest.stages or set(self._nest.stages[0].held) != set(axes):
                raise UnsupportedError(f"place {tensor.name} first, by total() over the same axes")
            return self._nest.stages[0]()

        value = map_reads(inline(self._output(*self._at)), staged)
        store = self._nest.memory.store(self._name, self._at, value)
        return self._nest.output("result", axes, store)

    def plan(self) -> CheckedPlan:
        """Takes the steps that nest, share out, unroll and vectorize the stages."""
        if not self._nest.stages or self._nest.stages[-1].name != "result":
            raise UnsupportedError("call result() before plan()")
        return CheckedPlan(self._nest)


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
            steps = self._planned(kernels.declare(self.problem), config).steps
        except TilewrightError as refusal:
            steps = [str(refusal)]
        return revised(self.version, steps, getattr(self.problem, "intrinsics", ()))

    def program(self, declaration: Declaration, c: Config) -> CpuProgram:
        plan = self._planned(declaration, c)
        with blaming(self.plan, TilewrightError):
            plan.module  # noqa: B018 - it applies the last steps, which may be refused
        return CpuProgram(self.machine.target, plan.nest.memory, "vector", [plan])

    def _planned(self, declaration: Declaration, c: Config) -> CheckedPlan:
        with blaming(self.plan, TilewrightError):
            if not isinstance(plan := self.plan(Loops(declaration), c), CheckedPlan):
                raise InputError("plan() must return what loops.plan() gave it")
            return plan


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


def _require_whole(stage: str, axes: Sequence[Axis], dims: Sequence[Dim]) -> None:
    """Each element must be visited once: by all the axes of one split, down to single steps."""
    if not all(isinstance(axis, Axis) for axis in axes):
        raise UnsupportedError(
            f"{stage} takes axes, one by one, from a dimension's whole() or split()"
        )
    for axis in axes:
        if axis.dim not in dims:
            raise UnsupportedError(f"{stage} has no loop over {axis.name}, which is reduced")
    for dim in dims:
        own = [axis for axis in axes if axis.dim is dim]
        chained = [axis.parent for axis in own] == [None, *own[:-1]]
        if not (chained and own[-1].unit == 1 and all(axis.grain == 1 for axis in own)):
            given = ", ".join(axis.name for axis in own) or "none"
            raise UnsupportedError(
                f"{stage} must have every axis of one split of {dim.index.name}, outermost first "
                f"and down to a unit of 1; it has {given}"
            )
