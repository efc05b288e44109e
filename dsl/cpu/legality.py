"""Plans that refuse an illegal step by the names of its stages and axes. It holds for any plan."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, wraps
from inspect import signature
from itertools import pairwise
from math import prod
from numbers import Integral
from typing import Any

from tvm import s_tir

from tilewright.dsl.cpu.dims import Axis, Dim
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stage, Stages
from tilewright.problems.errors import UnsupportedError

MOST_UNROLLED = 1024
"""Copies of a statement. Far more would take LLVM minutes."""
MOST_IN_REGISTERS = 16384
"""Elements. What does not fit the registers lies on a thread's stack."""


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


def _names(axes: Iterable[Axis]) -> str:
    return ", ".join(axis.name for axis in axes)


class CheckedDim(Dim):
    def split(self, edge: str | None = None, **units: int) -> tuple[Axis, ...]:
        sizes = list(units.values())
        _require(
            sizes and all(isinstance(size, Integral) and size > 0 for size in sizes),
            "split takes a positive integer for each axis, as in split(mo=48, mt=6, r=1)",
        )
        _require(edge in (None, *units), f"split has no axis {edge!r}; use {', '.join(units)}")
        for (outer, large), (inner, small) in pairwise(units.items()):
            _require(large % small == 0, f"{inner}={small} must divide {outer}={large}")
        return super().split(edge, **{name: int(size) for name, size in units.items()})


def _step(method: Callable[..., None]) -> Callable[..., None]:
    """Notes a step, once its stages are known to be the plan's and its axes the last stage's."""
    parameters = signature(method)

    @wraps(method)
    def step(plan: "CheckedPlan", *arguments: Any, **keywords: Any) -> None:
        bound, words, stage = parameters.bind(plan, *arguments, **keywords), [], None
        for name, given in list(bound.arguments.items())[1:]:
            if name == "axes":
                _require(isinstance(given, Iterable), f"{method.__name__} takes a list of axes")
                given = bound.arguments[name] = tuple(given)
            for value in given if name in ("axes", "stages") else [given]:
                if name in ("stage", "stages", "producer", "consumer"):
                    _require(
                        value in plan.nest.stages,
                        f"{method.__name__} takes a stage of this plan as its {name}",
                    )
                    stage = value
                elif name in ("axis", "axes") and stage:
                    loops = plan._order(stage)
                    _require(
                        isinstance(value, Axis) and value in loops,
                        f"{stage.name} has no loop {getattr(value, 'name', 'like that')}; "
                        f"{method.__name__} takes its axes {_names(loops)}",
                    )
                words.append(_described(value))
        plan.steps.append(f"{method.__name__}({', '.join(words)})")
        try:
            method(*bound.args, **bound.kwargs)
        except s_tir.ScheduleError:
            raise UnsupportedError(
                f"{method.__name__} cannot rearrange the loops of {stage and stage.name} that way; "
                "no loop may cross one at which a stage is computed"
            ) from None

    return step


def _described(value: object) -> str:
    if isinstance(value, Axis):
        return f"{value.dim.index.name} {value.extent}x{value.unit} {value.is_edge} {value.name}"
    return str(getattr(value, "name", value))


class CheckedPlan(Plan):
    """`steps` describes all that was asked of it."""

    def __init__(self, nest: Stages) -> None:
        super().__init__(nest)
        self.steps = [f"{s.name}({', '.join(map(_described, s.axes))})" for s in nest.stages]
        self._marks: dict[tuple[Stage, Axis], str] = {}
        self._arranged: set[Stage] = set()
        self._in_registers: set[Stage] = set()

    storage_align, peel, tensorize = (
        _step(Plan.storage_align),
        _step(Plan.peel),
        _step(Plan.tensorize),
    )
    prefetch, skip_unless = _step(Plan.prefetch), _step(Plan.skip_unless)

    @_step
    def reorder(self, stage: Stage, *axes: Axis) -> None:
        _require(len(set(axes)) == len(axes), f"reorder names an axis twice: {_names(axes)}")
        moved = iter(axes)
        order = [next(moved) if axis in axes else axis for axis in self._order(stage)]
        for position, axis in enumerate(order):
            if axis.parent in order[position:] and axis.parent:
                raise UnsupportedError(
                    f"{axis.name} is a part of {axis.parent.name}, so must stay inside it"
                )
        super().reorder(stage, *axes)
        self._arranged.add(stage)

    @_step
    def compute_at(self, producer: Stage, consumer: Stage, axis: Axis) -> None:
        stages = self.nest.stages
        _require(
            producer.buffer is not None and stages.index(producer) < stages.index(consumer),
            f"{consumer.name} does not read {producer.name}; compute_at takes the producer first",
        )
        _require(
            producer not in self._arranged,
            f"compute_at makes the loops of {producer.name} anew; take it before the steps on them",
        )
        super().compute_at(producer, consumer, axis)

    @_step
    def keep_in_registers(self, *stages: Stage) -> None:
        for stage in stages:
            _require(
                stage.buffer is not None, f"{stage.name} is stored in memory, not in registers"
            )
        super().keep_in_registers(*stages)
        self._in_registers.update(stages)

    @_step
    def parallelize(self, stage: Stage, axes: Iterable[Axis], threads: int) -> None:
        _require(
            isinstance(threads, Integral) and threads > 0,
            f"threads must be 1 or more, not {threads!r}",
        )
        for axis in axes:
            name = axis.name
            _require(
                not stage.held or axis in stage.held,
                f"{name} is reduced, so threads would race for {stage.name}; share a kept axis",
            )
            _require(
                axis.parent is None,
                f"{name} is not the first axis of its split, so cannot be shared",
            )
            _require(
                not axis.is_edge,
                f"{name} has code of its own for its last step, so cannot be shared; "
                f'name a second axis for that, as in split("tile", {name}={axis.unit}, '
                f"tile={axis.unit}, ...)",
            )
            self._mark(stage, axis, "parallel")
        super().parallelize(stage, axes, int(threads))

    @_step
    def unroll(self, stage: Stage, *axes: Axis) -> None:
        for axis in axes:
            self._mark(stage, axis, "unrolled")
        super().unroll(stage, *axes)

    @_step
    def vectorize(self, stage: Stage, axis: Axis, lanes: int | None = None) -> None:
        _require(
            lanes in (None, *(2**n for n in range(1, 11))),
            f"lanes must be a power of 2, not {lanes!r}",
        )
        self._mark(stage, axis, "vectorized")
        super().vectorize(stage, axis, lanes)

    @cached_property
    def module(self) -> Any:
        for stage in self.nest.stages:
            for reason in self._faults(stage):
                raise UnsupportedError(reason)
        return super().module

    def _mark(self, stage: Stage, axis: Axis, kind: str) -> None:
        before = self._kind(stage, axis) or kind
        _require(
            before == kind, f"{axis.name} of {stage.name} is {before}, so cannot also be {kind}"
        )
        self._marks[stage, axis] = kind
        self._arranged.add(stage)

    def _sharing(self, stage: Stage, axis: Axis) -> list[Stage]:
        """The stages within one of a stage's loops."""
        loop = self._schedule.get(self._loops[stage][axis])
        theirs = ((other, self._loops[other].get(axis)) for other in self.nest.stages)
        return [other for other, own in theirs if own and self._schedule.get(own).same_as(loop)]

    def _kind(self, stage: Stage, axis: Axis) -> str | None:
        marks = (self._marks.get((other, axis)) for other in self._sharing(stage, axis))
        return next(filter(None, marks), None)

    def _faults(self, stage: Stage) -> Iterator[str]:
        """What is wrong with the loops around a stage, now that they are all in place."""
        order, name = self._order(stage), stage.name
        kinds = {axis: self._kind(stage, axis) for axis in order}
        for outer, inner in pairwise(order):
            if kinds[outer] == "vectorized":
                yield (
                    f"{outer.name} is vectorized, but {name} has {inner.name} inside it; "
                    f"vectorize the innermost loop, {order[-1].name}"
                )
            if kinds[inner] == "parallel" and kinds[outer] != "parallel":
                yield (
                    "only the outermost loops can be shared, "
                    f"and {name} has {outer.name} outside {inner.name}"
                )
            if kinds[inner] == "parallel" and self._sharing(stage, outer) != self._sharing(
                stage, inner
            ):
                yield (
                    f"a stage is computed between the shared loops {outer.name} and {inner.name}; "
                    f"compute it at {inner.name}"
                )
        for axis in order:
            stages = self._sharing(stage, axis)
            if kinds[axis] == "parallel" and all(other.buffer is not None for other in stages):
                yield (
                    f"each thread has a {name} of its own, so {axis.name} cannot be shared there; "
                    f"compute_at the stage that reads {name}, and parallelize that one"
                )
            if kinds[axis] == "vectorized" and len(stages) > 1:
                yield (
                    f"{axis.name} is vectorized, so {stages[0].name} cannot be computed at it; "
                    "use a loop further out"
                )
        unrolled = [axis for axis in order if kinds[axis] == "unrolled"]
        if (copies := prod(axis.extent for axis in unrolled)) > MOST_UNROLLED:
            yield (
                f"unrolling {_names(unrolled)} makes {copies} copies of {name}, "
                f"and {MOST_UNROLLED} is the most; split them"
            )
        own = [
            axis for axis in stage.held if axis in order and self._sharing(stage, axis)[-1] is stage
        ]
        if (
            stage in self._in_registers
            and (size := prod(a.extent for a in own)) > MOST_IN_REGISTERS
        ):
            yield (
                f"{name} holds {size} elements along {_names(own)}, too many for registers; "
                "compute_at a loop further in"
            )
