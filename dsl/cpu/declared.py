"""The tensors of a declaration as stages, in loops that a schedule chooses."""

from collections.abc import Sequence
from functools import cached_property

from tilewright.dsl.cpu.builder import Builder
from tilewright.dsl.cpu.dims import Axis, Dim
from tilewright.dsl.cpu.legality import CheckedDim
from tilewright.dsl.cpu.stages import Stage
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
from tilewright.problems.errors import UnsupportedError


class DeclaredStages(Builder):
    """For an output that reads at most one reduction, at its own place."""

    declaration: Declaration

    @cached_property
    def dims(self) -> list[Dim]:
        """The dimensions of the output."""
        return [CheckedDim(f"i{d}", size) for d, size in enumerate(shape_of(self._output))]

    @cached_property
    def reduced(self) -> list[Dim]:
        """The dimensions that its reduction runs over."""
        extents = extents_of(self._sums[0].op.body[0]) if self._sums else {}
        return [CheckedDim(f"k{d}", size) for d, size in enumerate(extents.values())]

    def total(self, *axes: Axis) -> Stage:
        """The reduction, in loops over these axes, outermost first."""
        if not self._sums or shape_of(self._sums[0]) != shape_of(self._output):
            raise UnsupportedError(f"{self._name} reads no reduction of its own shape")
        if self.stages:
            raise UnsupportedError("call total() once, before result()")
        _require_whole("total", axes, [*self.dims, *self.reduced])
        reduction = element(self._sums[0], self._at)
        summed = dict(zip(extents_of(reduction), (dim.index for dim in self.reduced), strict=True))
        term = substitute(inline(reduction.source[0]), summed)
        over = [axis for axis in axes if axis.dim in self.reduced]
        return self.reduction("total", axes, over, term, reducer_of(reduction))

    def result(self, *axes: Axis) -> Stage:
        """The output, in loops over the axes that `total` has for `dims`."""
        if self.run or any(stage.name == "result" for stage in self.stages):
            raise UnsupportedError("call result() once")
        _require_whole("result", axes, self.dims)

        def staged(tensor: Tensor, at: list[Expr]) -> Expr | None:
            if not is_reduction(tensor):
                return None
            if list(map(str, at)) != list(map(str, self._at)):
                raise UnsupportedError(f"{self._name} must read {tensor.name} at its own place")
            if not self.stages or set(self.stages[0].held) != set(axes):
                raise UnsupportedError(f"place {tensor.name} first, by total() over the same axes")
            return self.stages[0]()

        value = map_reads(inline(self._output(*self._at)), staged)
        store = self.memory.store(self._name, self._at, value)
        return self.output("result", axes, store)

    @cached_property
    def _sums(self) -> list[Tensor]:
        outputs, sums = (
            self.declaration.outputs,
            list(filter(is_reduction, self.declaration.tensors())),
        )
        if len(outputs) > 1 or len(sums) > 1:
            names = ", ".join([*outputs, *(tensor.name for tensor in sums)])
            raise UnsupportedError(
                f"a written schedule has one output and one reduction, not {names}"
            )
        return sums

    @property
    def _name(self) -> str:
        return next(iter(self.declaration.outputs))

    @property
    def _output(self) -> Tensor:
        return self.declaration.outputs[self._name]

    @property
    def _at(self) -> list[Expr]:
        return [dim.index for dim in self.dims]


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
