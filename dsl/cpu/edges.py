"""Lowering: cut whole-tile loops back to the true sizes, and share the outermost among threads.

for mt in range(33):                for mt in range(32):
    for r in unrolled(6): ...  ->       for r in unrolled(6): ...
                                    for r in unrolled(5): ...       # mt = 32, of 197 rows
"""

from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from math import gcd, prod

import tvm_ffi
from tvm import tirx

from tilewright.dsl.cpu.dims import Axis, check
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Mutator,
    Stmt,
    Var,
    analyzer_for,
    clamp,
    constant_of,
    find,
    index,
    sequence,
    simplify,
)
from tilewright.targets.sizes import task_after

LANES = "lanes"
"""The annotation that gives a vectorized loop's width."""

NOTHING = tirx.Evaluate(0)


@dataclass(frozen=True)
class _Scope:
    """What the enclosing loops have settled.

    `left` counts the elements from the start of an axis's current step to the end of the
    dimension; it is None where that step is known to be whole.
    """

    values: dict[Var, Expr] = field(default_factory=dict)
    left: dict[Axis, Expr | None] = field(default_factory=dict)


def trim(body: Stmt, plan: Plan, part: Expr, parts: Expr) -> tuple[Stmt, int | None]:
    """The code of one thread's part, and how many tasks there are, if that is a constant."""
    trimmer = _Trimmer(plan, part, parts)
    return trimmer.visit(body, _Scope()), trimmer.tasks


def shared_loop(var: Var, extent: Expr, body: Stmt, part: Expr, parts: Expr) -> Stmt:
    """One part's run of a loop's steps."""
    first, end = (tirx.truncdiv(extent * p, parts) for p in (part, part + 1))
    return tirx.For(var, first, end - first, tirx.ForKind.SERIAL, body)


class _Trimmer:
    def __init__(self, plan: Plan, part: Expr, parts: Expr) -> None:
        self.plan, self.part, self.parts = plan, part, parts
        self.tasks: int | None = 1

    def visit(self, node: Stmt, scope: _Scope) -> Stmt:
        def loop(node: tirx.For, _: Mutator) -> Stmt:
            if node.kind == tirx.ForKind.PARALLEL:
                return self.share(node, scope)
            return self.loop(node, scope)

        callbacks = [(tirx.For, loop), (tirx.Var, lambda var, _: scope.values.get(var, var))]
        return tvm_ffi.structural_mutate(node, callbacks)

    def share(self, outermost: tirx.For, scope: _Scope) -> Stmt:
        loops = [outermost]
        while isinstance(body := loops[-1].body, tirx.For) and body.kind == tirx.ForKind.PARALLEL:
            loops.append(body)
        axes = [self.plan.axis_of[loop.loop_var] for loop in loops]
        assert not any(axis.parent or axis.is_specialized for axis in axes), (
            "only blocks run in parallel"
        )
        extents = [(index(axis.dim.size) + axis.unit - 1) // axis.unit for axis in axes]
        fixed = prod(constant_of(extent) or 1 for extent in extents)
        spare = self.plan.threads // gcd(self.plan.threads, fixed)
        for position, axis in enumerate(axes):
            if axis.evened:
                blocks = (extents[position] + spare - 1) // spare * spare
                extents[position] = tirx.min(blocks, _tiles(axis))
        tasks = prod(extents, start=index(1))
        count, within = constant_of(tasks), find(loops[-1].body, tirx.For)
        nested = any(loop.kind == tirx.ForKind.PARALLEL for loop in within)
        check(not nested or self.plan.threads == 1, "a stage lies between loops that threads share")
        self.tasks = count and self.tasks and max(count, self.tasks)
        task = tirx.Var("task", INDEX)
        bindings: list[Stmt] = []
        for position, (loop, axis) in enumerate(zip(loops, axes, strict=True)):
            value = index(0)
            if axis.extent > 1 or axis.evened:
                value = tirx.Var(axis.name, INDEX)
                inner = prod(extents[position + 1 :], start=index(1))
                step = tirx.truncmod(tirx.truncdiv(task, inner), extents[position])
                bindings.append(tirx.Bind(value, step))
            scope = self.enter(loop, axis, scope, value, index(axis.dim.size))
            if axis.evened:
                scope = _evened(axis, value, extents[position], scope, bindings)
        body = sequence(*bindings, self.visit(loops[-1].body, scope))
        if count == 1:
            return tirx.IfThenElse(tirx.EQ(self.part, index(0)), body, None)
        if count and (weights := self.plan.weights.get(axes[0])):
            each, parts = count // len(weights), (self.part, self.part + 1)
            shares = (tirx.truncdiv(p * (sum(weights) * each), self.parts) for p in parts)
            first, end = (task_after(work, weights, each, clamp) for work in shares)
            return tirx.For(task, first, end - first, tirx.ForKind.SERIAL, body)
        return shared_loop(task, tasks, body, self.part, self.parts)

    def loop(self, loop: tirx.For, scope: _Scope) -> Stmt:
        axis = self.plan.axis_of.get(loop.loop_var)
        if axis is None or axis in scope.left:  # a moved stage repeats outer axes as single steps
            return self.repeat(loop, None, scope, loop.extent, None)
        left = index(axis.dim.size) if axis.parent is None else scope.left[axis.parent]
        if left is None or axis.grain == axis.extent > 1:
            return self.repeat(loop, axis, scope, loop.extent, None)
        if axis.is_specialized:
            return self.peel(loop, axis, scope, left)
        steps = (left + axis.unit * axis.grain - 1) // (axis.unit * axis.grain) * axis.grain
        extent = steps if axis.parent is None else tirx.min(loop.extent, steps)
        if axis.extent == 1 < axis.unit and not isinstance(axis.dim.size, int):
            # One block of a sum is entered even if it is empty, since the sum starts there. If it
            # could be skipped, LLVM would keep the last sums alive, and spill registers for them.
            extent = index(1)
        elif axis.dim.varies:
            ends = analyzer_for({}, extent).const_int_bound(extent)
            extent = index(int(ends.min_value)) if ends.min_value == ends.max_value else extent
        return self.repeat(loop, axis, scope, extent, left)

    def peel(self, loop: tirx.For, axis: Axis, scope: _Scope, left: Expr) -> Stmt:
        """The whole steps of a specialized axis, then a copy of the body for each remainder."""
        size, whole = axis.dim.size, simplify(tirx.min(loop.extent, left // axis.unit))
        inner = replace(scope, values=scope.values | {axis.dim.rest: index(axis.unit)})
        pieces = [self.repeat(loop, axis, inner, whole, None)]
        last = (left if axis.parent and axis.parent.evened else index(size)) % axis.unit
        for low, high in self.tails(loop, axis):
            rest = index(low) if low == high else clamp(last, low, high)
            values = scope.values | {loop.loop_var: whole, axis.dim.rest: rest}
            tail = self.visit(loop.body, _Scope(values, scope.left | {axis: rest}))
            here = tirx.all(left < axis.unit * axis.extent, last == rest)
            if constant_of(here) != 0:
                pieces.append(tail if constant_of(here) else tirx.IfThenElse(here, tail, None))
        return sequence(*pieces)

    def tails(self, loop: tirx.For, axis: Axis) -> list[tuple[int, int]]:
        """The least and the greatest remainder for each copy of the body.

        Remainders of a dimension that varies share one, unless they unroll a loop differently.
        """
        step = 1
        if axis.dim.varies:
            loops = (each for each in find(loop, tirx.For) if each.kind == tirx.ForKind.UNROLLED)
            axes = filter(None, (self.plan.axis_of.get(each.loop_var) for each in loops))
            step = gcd(axis.unit, *(a.unit * a.grain for a in axes if a.parent is axis))
        alike = groupby(axis.dim.remainders(axis.unit), lambda rest: (rest - 1) // step)
        return [(rests[0], rests[-1]) for rests in (list(group) for _, group in alike)]

    def repeat(
        self, loop: tirx.For, axis: Axis | None, scope: _Scope, extent: Expr, left: Expr | None
    ) -> Stmt:
        interior, length = self.plan.interiors.get(loop.loop_var), constant_of(extent)
        if interior is None or length is None:
            return self.steps(loop, axis, scope, 0, extent, left)
        cuts = [step for step in range(length) if step not in interior[1:]]
        runs = pairwise([*cuts, length])
        return sequence(*(self.steps(loop, axis, scope, a, index(b - a), left) for a, b in runs))

    def steps(
        self,
        loop: tirx.For,
        axis: Axis | None,
        scope: _Scope,
        first: int,
        extent: Expr,
        left: Expr | None,
    ) -> Stmt:
        kind = tirx.ForKind(loop.kind)
        if loop.loop_var in self.plan.vector_loops:
            kind = tirx.ForKind.VECTORIZED
        if constant_of(extent) == 0:
            return NOTHING
        if constant_of(extent) == 1:
            return self.visit(loop.body, self.enter(loop, axis, scope, index(first), left))
        if kind == tirx.ForKind.UNROLLED and constant_of(extent) is None:
            kind = tirx.ForKind.SERIAL
        var = tirx.Var(axis.name if axis else loop.loop_var.name, INDEX)
        body = self.visit(loop.body, self.enter(loop, axis, scope, var + first, left))
        width = {LANES: self.plan.lanes[axis]} if axis in self.plan.lanes else None
        return tirx.For(var, index(0), extent, kind, body, annotations=width)

    def enter(
        self, loop: tirx.For, axis: Axis | None, scope: _Scope, value: Expr, left: Expr | None
    ) -> _Scope:
        values = scope.values | {loop.loop_var: value}
        if axis is None:
            return _Scope(values, scope.left)
        if axis.evened:  # Unless threads share them, its steps are as they were split.
            values[axis.evened[0]] = value * axis.unit
        is_ragged = axis.dim.remainders(axis.unit) or axis.evened
        inside = left - value * axis.unit if left is not None and is_ragged else None
        return _Scope(values, scope.left | {axis: inside})


def _tiles(axis: Axis) -> Expr:
    assert axis.evened
    return (index(axis.dim.size) + axis.evened[1] - 1) // axis.evened[1]


def _evened(axis: Axis, step: Expr, steps: Expr, scope: _Scope, bindings: list[Stmt]) -> _Scope:
    """The scope within one of so many nearly equal steps. Adds the names that it needs."""
    assert axis.evened
    (symbol, tile), start, length = axis.evened, tirx.Var("start", INDEX), tirx.Var("length", INDEX)
    first, end = (
        tirx.truncdiv(_tiles(axis) * i + steps - 1, steps) * tile for i in (step, step + 1)
    )
    span = tirx.max(tirx.min(tirx.min(end, index(axis.dim.size)) - start, axis.unit), 0)
    bindings += [tirx.Bind(start, first), tirx.Bind(length, span)]
    return _Scope(scope.values | {symbol: start}, scope.left | {axis: length})
