"""Schedules that users write, for an output that reads at most one reduction, at its own place."""

from abc import abstractmethod
from collections.abc import Sequence

from tilewright.dsl.cpu.dims import Axis, Dim
from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.nest import Nest, Stage
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.declaration import Declaration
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
from tilewright.dsl.reductions import extents_of, reducer_of
from tilewright.problems.custom import blamed
from tilewright.problems.errors import TilewrightError, UnsupportedError
from tilewright.spaces.space import Config, Space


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
        self.dims = [Dim(f"i{d}", size) for d, size in enumerate(shape_of(self._output))]
        self._at = [dim.index for dim in self.dims]
        extents = extents_of(self._sums[0].op.body[0]) if self._sums else {}
        self._reduced = {var: Dim(f"k{d}", size) for d, (var, size) in enumerate(extents.items())}
        self.reduced = list(self._reduced.values())
        self._nest = Nest(Memory(declaration.problem))

    def total(self, *axes: Axis) -> Stage:
        """The reduction, in loops over these axes, outermost first."""
        if not self._sums or shape_of(self._sums[0]) != shape_of(self._output):
            raise UnsupportedError(f"{self._name} reads no reduction of its own shape")
        _require_whole("total", axes, [*self.dims, *self.reduced])
        reduction = element(self._sums[0], self._at)
        summed = dict(zip(extents_of(reduction), (dim.index for dim in self.reduced), strict=True))
        term = substitute(inline(reduction.source[0]), summed)
        over = [axis for axis in axes if axis.dim in self.reduced]
        return self._nest.reduction("total", axes, over, term, reducer_of(reduction))

    def result(self, *axes: Axis) -> Stage:
        """The output, in loops over the axes that `total` has for `dims`."""
        _require_whole("result", axes, self.dims)

        def staged(tensor: Tensor, at: list[Expr]) -> Expr | None:
            if not is_reduction(tensor):
                return None
            if list(map(str, at)) != list(map(str, self._at)):
                raise UnsupportedError(
                    f"{self._name} reads {tensor.name} at {at}, not at its own place"
                )
            if not self._nest.stages or set(self._nest.stages[0].held) != set(axes):
                raise UnsupportedError(f"place {tensor.name} first, by total() over the same axes")
            return self._nest.stages[0]()

        value = map_reads(inline(self._output(*self._at)), staged)
        store = self._nest.memory.store(self._name, self._at, value)
        return self._nest.output("result", axes, store)

    def plan(self) -> Plan:
        """Takes the steps that nest, share out, unroll and vectorize the stages."""
        if not self._nest.stages or self._nest.stages[-1].name != "result":
            raise UnsupportedError("call result() before plan()")
        return Plan(self._nest)


class Schedule(Space):
    """Derive from it: declare knobs, and write `plan`. `self.problem` and `self.machine` are set.

    Raise `version` when a config comes to mean other code, so that its records go stale.
    """

    name = "written"
    version = 1

    @abstractmethod
    def plan(self, loops: Loops, c: Config) -> Plan: ...

    def default(self) -> Config:
        """The first value of each knob."""
        return self.nearest({})

    def program(self, declaration: Declaration, c: Config) -> CpuProgram:
        try:
            plan = self.plan(Loops(declaration), c)
            plan.module  # noqa: B018 - it applies the last steps, which may be refused
        except Exception as error:
            kind = UnsupportedError if isinstance(error, UnsupportedError) else TilewrightError
            raise kind(blamed(error, self.plan.__code__.co_filename)) from error
        return CpuProgram(self.machine.target, plan.nest.memory, "vector", [plan])


def _require_whole(stage: str, axes: Sequence[Axis], dims: Sequence[Dim]) -> None:
    """Each element must be visited once: by all the axes of one split, down to single steps."""
    for dim in dict.fromkeys([*dims, *(axis.dim for axis in axes)]):
        own = [axis for axis in axes if axis.dim is dim]
        chained = [axis.parent for axis in own] == [None, *own[:-1]]
        even = all(axis.parent is None or axis.parent.unit % axis.unit == 0 for axis in own)
        if dim not in dims or not (chained and even and own[-1].unit == 1):
            raise UnsupportedError(
                f"{stage} must have every axis of one split of {dim.index.name}, outermost first, "
                "with units that each divide the one before and end in 1"
            )
