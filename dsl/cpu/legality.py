"""Plans that refuse an illegal step by the names of its stages and axes. It holds for any plan."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, wraps
from inspect import signature
from itertools import pairwise
from math import prod
from numbers import Integral

import tvm
from tvm import s_tir, tirx

from tilewright.dsl.cpu.bounds import Path
from tilewright.dsl.cpu.dims import Axis, check
from tilewright.dsl.cpu.intrinsics.tensor import TensorIntrinsic
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import InferredStage, Stage, Stages
from tilewright.dsl.expr import variable
from tilewright.dsl.expr.operators import floats_in
from tilewright.problems.errors import UnsupportedError

MOST_UNROLLED = 1024
"""Copies of a statement. Far more would take LLVM minutes."""
MOST_IN_REGISTERS = 16384
"""Elements. What does not fit the registers lies on a thread's stack."""


def _names(axes: Iterable[Axis]) -> str:
    return ", ".join(axis.name for axis in axes)


def _step(method: Callable[..., None]) -> Callable[..., None]:
    """Notes a step, once its stages are known to be the plan's and its axes the last stage's."""
    parameters = signature(method)

    @wraps(method)
    def step(plan: "CheckedPlan", *arguments: object, **keywords: object) -> None:
        bound, words, stage = parameters.bind(plan, *arguments, **keywords), [], None
        for name, given in list(bound.arguments.items())[1:]:
            if name == "axes":
                check(isinstance(given, Iterable), f"{method.__name__} takes a list of axes")
                given = bound.arguments[name] = tuple(given)
            for value in given if name in ("axes", "stages") else [given]:
                if name in ("stage", "stages", "producer", "consumer"):
                    check(
                        value in plan.stages.in_order,
                        f"{method.__name__} takes a stage of this plan as its {name}",
                    )
                    stage = value
                elif (
                    name in ("axis", "axes")
                    and stage
                    and value is not parameters.parameters[name].default
                ):
                    loops = plan._order(stage)
                    check(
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
        steps = f"{value.extent}x{value.unit}"
        return f"{value.dim.index.name} {steps} {value.is_specialized} {value.name}"
    return str(getattr(value, "name", value))


def _revised(intrinsic: TensorIntrinsic) -> TensorIntrinsic:
    """Under a name that follows its forms, since TVM and the caches know it by its name."""
    at = [variable(name) for name in intrinsic.loops]
    buffers = intrinsic._buffers()
    forms = intrinsic.meaning(*buffers, *at), intrinsic.lowering(*buffers)
    check(
        isinstance(forms[0], tirx.BufferStore) and isinstance(forms[1], tirx.Stmt),
        f"the meaning and the lowering of {intrinsic.name} must each return a lang.store(...)",
    )
    parts = [(str(form), floats_in(form)) for form in forms], intrinsic.operands, intrinsic.loops
    return replace(intrinsic, name=f"{intrinsic.name}#{zlib.crc32(repr(parts).encode()):08x}")


class CheckedPlan(Plan):
    """`steps` describes all that was asked of it."""

    def __init__(self, stages: Stages) -> None:
        super().__init__(stages)
        self.steps = [f"{s.name}({', '.join(map(_described, s.axes))})" for s in stages.in_order]
        self._marks: dict[tuple[Stage, Axis], str] = {}
        self._arranged: set[Stage] = set()
        self._in_registers: set[Stage] = set()

    storage_align, peel = _step(Plan.storage_align), _step(Plan.peel)
    prefetch, skip_unless = _step(Plan.prefetch), _step(Plan.skip_unless)

    @_step
    def reorder(self, stage: Stage, *axes: Axis) -> None:
        check(len(set(axes)) == len(axes), f"reorder names an axis twice: {_names(axes)}")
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
        stages = self.stages.in_order
        check(
            producer.storage is not None and stages.index(producer) < stages.index(consumer),
            f"{consumer.name} does not read {producer.name}; compute_at takes the producer first",
        )
        check(
            self.stages.is_private(producer),
            f"nothing before this plan() reads {producer.name}; make it before its readers",
        )
        check(
            isinstance(producer, InferredStage) or producer not in self._arranged,
            f"compute_at makes the loops of {producer.name} anew; take it before the steps on them",
        )
        try:
            super().compute_at(producer, consumer, axis)
        except s_tir.ScheduleError:
            raise UnsupportedError(
                f"every stage that reads {producer.name} must lie inside the loop {axis.name} of "
                f"{consumer.name}; compute_at the readers first, there or further in"
            ) from None

    @_step
    def store_at(self, producer: Stage, consumer: Stage, axis: Axis | None = None) -> None:
        check(
            isinstance(producer, InferredStage),
            f"{producer.name} does not slide, since no two steps read the same element of it; "
            "store_at takes a stage with axes of its own dims_of(name)",
        )
        super().store_at(producer, consumer, axis)

    @_step
    def tensorize(self, stage: Stage, intrinsic: TensorIntrinsic) -> None:
        check(isinstance(intrinsic, TensorIntrinsic), "tensorize takes a TensorIntrinsic")
        axes = stage.axes[-len(intrinsic.loops) :]
        check(
            [axis.extent for axis in axes] == list(intrinsic.loops.values()),
            f"{intrinsic.name} has loops of {list(intrinsic.loops.values())} steps, "
            f"but {stage.name} ends in {_names(axes)}, of {[axis.extent for axis in axes]}",
        )
        intrinsic = _revised(intrinsic)
        self.steps.append(intrinsic.name)
        super().tensorize(stage, intrinsic)
        self._arranged.add(stage)

    @_step
    def keep_in_registers(self, *stages: Stage) -> None:
        for stage in stages:
            check(stage.storage is not None, f"{stage.name} is stored in memory, not in registers")
            check(
                not isinstance(stage, InferredStage),
                f"{stage.name} has inferred bounds, so cannot stay in registers; "
                "give it the axes of the stage that reads it",
            )
        super().keep_in_registers(*stages)
        self._in_registers.update(stages)

    @_step
    def parallelize(self, stage: Stage, axes: Iterable[Axis], threads: int) -> None:
        check(
            isinstance(threads, Integral) and threads > 0,
            f"threads must be 1 or more, not {threads!r}",
        )
        for axis in axes:
            name = axis.name
            check(
                not stage.held or axis in stage.held,
                f"{name} is reduced, so threads would race for {stage.name}; share a kept axis",
            )
            check(
                axis.parent is None,
                f"{name} is not the first axis of its split, so cannot be shared",
            )
            check(
                not axis.is_specialized,
                f"{name} has code of its own for its last step, so cannot be shared; "
                f'name a second axis for that, as in split("tile", {name}={axis.unit}, '
                f"tile={axis.unit}, ...)",
            )
            self._mark(stage, axis, "parallel")
        super().parallelize(stage, axes, int(threads))

    @_step
    def weigh(self, stage: Stage, axis: Axis, weights: Sequence[int]) -> None:
        check(axis is self._order(stage)[0], f"{axis.name} is not the outermost loop")
        check(
            isinstance(weights, Sequence)
            and len(weights) == axis.steps
            and all(isinstance(weight, Integral) and weight > 0 for weight in weights),
            f"weigh takes a positive integer for each of the {axis.steps} steps of {axis.name}",
        )
        super().weigh(stage, axis, [*map(int, weights)])

    @_step
    def unroll(self, stage: Stage, *axes: Axis) -> None:
        for axis in axes:
            self._mark(stage, axis, "unrolled")
        super().unroll(stage, *axes)

    @_step
    def vectorize(self, stage: Stage, axis: Axis, lanes: int | None = None) -> None:
        check(
            lanes in (None, *(2**n for n in range(1, 11))),
            f"lanes must be a power of 2, not {lanes!r}",
        )
        self._mark(stage, axis, "vectorized")
        super().vectorize(stage, axis, lanes)

    @cached_property
    def module(self) -> tvm.IRModule:
        for reason in self._misplaced():
            raise UnsupportedError(reason)
        self.placements  # noqa: B018 - it narrows the loops that are counted next
        for stage in self.stages.in_order:
            for reason in self._faults(stage):
                raise UnsupportedError(reason)
        try:
            return super().module
        except s_tir.ScheduleError:
            pairs = ", ".join(f"{i.name} for {stage.name}" for stage, i in self.tensorized.items())
            raise UnsupportedError(
                f"tensorize cannot use {pairs}: its meaning must be the stage's own statement, "
                "and its operands stages of the same types, in order, which are in the scope "
                '"local" if they are kept in registers and otherwise "global"'
            ) from None

    def _mark(self, stage: Stage, axis: Axis, kind: str) -> None:
        before = self._kind(stage, axis) or kind
        check(before == kind, f"{axis.name} of {stage.name} is {before}, so cannot also be {kind}")
        self._marks[stage, axis] = kind
        self._arranged.add(stage)

    def _sharing(self, stage: Stage, axis: Axis) -> list[Stage]:
        """The stages within one of a stage's loops."""
        loop = self._schedule.get(self._loops[stage][axis])
        theirs = ((other, self._loops[other].get(axis)) for other in self.stages.in_order)
        return [other for other, own in theirs if own and self._schedule.get(own).same_as(loop)]

    def _kind(self, stage: Stage, axis: Axis) -> str | None:
        marks = (self._marks.get((other, axis)) for other in self._sharing(stage, axis))
        return next(filter(None, marks), None)

    def _is_parallel(self, loops: Path) -> bool:
        """Whether the last of these loops is shared among threads."""
        marked = (pair for pair, kind in self._marks.items() if kind == "parallel")
        return any(self._path(*pair) == loops for pair in marked)

    def _misplaced(self) -> Iterator[str]:
        """What is wrong with where the stages are."""
        stages, memory = self.stages, self.stages.memory
        if getattr(stages, "stored", None):
            for name in memory.problem.outputs.keys() - {at.base for at in memory.places.values()}:
                yield f'nothing stores {name}; give it a stage by compute("{name}")'
        storing = [stage for stage in stages.in_order if not stages.is_private(stage)]
        alone = [stage.name for stage in storing if not self._is_parallel(self._path(stage)[:1])]
        if alone and len(alone) < len(storing):
            yield f"every thread would store {alone[0]}; parallelize it, or give it its own plan()"
        for window in self._stores.keys() - self._sites.keys():
            yield f"store_at needs a compute_at for {window.name}, at a loop further in"
        for window, (consumer, axis) in self._sites.items():
            site, name = self._path(consumer, axis), window.name
            readers = [reader for reader, read, _ in stages.reads if read is window]
            for stage in stages.in_order:
                shares = any(each.dim in window.dims for each in stage.axes)
                if (
                    shares
                    and self._path(stage)[: len(site) + 1] != self._path(window)[: len(site) + 1]
                ):
                    yield f"{stage.name} has the axes of {name}, so compute_at it in a loop of that"
                if stage in readers and self._path(stage)[: len(site)] != site:
                    yield (
                        f"{stage.name} reads {name} outside the loop {axis.name} of "
                        f"{consumer.name}; compute {name} further out, or {stage.name} further in"
                    )
            order = self._order(consumer)
            for inner in order[order.index(axis) + 1 :]:
                if self._kind(consumer, inner) == "parallel":
                    yield f"{name} is outside the shared loop {inner.name}; compute it at that"
            taken = self.tensorized.get(consumer)
            if self._kind(consumer, axis) == "vectorized" or (
                taken and axis in consumer.axes[-len(taken.loops) :]
            ):
                yield f"{axis.name} is vectorized or tensorized; compute {name} further out"
            if window in self._stores:
                owner, outer = self._stores[window]
                kept = self._path(owner, outer) if outer else ()
                if site[: len(kept)] != kept:
                    yield f"store_at takes a loop around {axis.name}, at which {name} is computed"
                for depth in range(len(kept), len(site)):
                    if self._is_parallel(site[: depth + 1]):
                        shared = site[depth][1].name
                        yield f"threads cannot share {name}; store it at {shared} or further in"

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
            if kinds[axis] == "parallel" and all(map(self.stages.is_private, stages)):
                yield (
                    f"each thread has a {name} of its own, so {axis.name} cannot be shared there; "
                    f"compute_at the stage that reads {name}, and parallelize that one"
                )
            if kinds[axis] == "vectorized" and len(stages) > 1:
                yield (
                    f"{axis.name} is vectorized, so {stages[0].name} cannot be computed at it; "
                    "use a loop further out"
                )
        if intrinsic := self.tensorized.get(stage):
            yield from stage.faults(kinds, stage in self._in_registers)
            axes = stage.axes[-len(intrinsic.loops) :]
            if tuple(order[-len(axes) :]) != axes or any(kinds[axis] for axis in axes):
                yield f"tensorize replaces {_names(axes)} of {name}; leave them plain and innermost"
            # A contraction pads its operands, also for the intrinsic that stores its sums.
            is_padded = (
                type(stage) not in (Stage, InferredStage) or intrinsic not in self.intrinsics
            )
            for axis in () if is_padded else axes:
                if axis.dim.remainders(axis.extent * axis.unit):
                    yield (
                        f"{intrinsic.name} has no form for a partial tile: {axis.dim.index.name} "
                        f"has {axis.dim.size} elements, and {axis.name} takes {axis.extent}"
                    )
        marked = [self._path(*pair) for pair, kind in self._marks.items() if kind == "unrolled"]
        path = self._path(stage)
        unrolled = [axis for depth, (_, axis) in enumerate(path) if path[: depth + 1] in marked]
        if (copies := prod(axis.steps for axis in unrolled)) > MOST_UNROLLED:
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
