"""The named steps of a CPU schedule: `s_tir.Schedule`, addressed by stages and axes."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import tvm
from tvm import s_tir, tirx

from tilewright.dsl.cpu.bounds import Path
from tilewright.dsl.cpu.dims import Axis
from tilewright.dsl.cpu.intrinsics.tensor import TensorIntrinsic
from tilewright.dsl.cpu.stages import InferredStage, Stage, Stages
from tilewright.dsl.cpu.windows import Placement, infer
from tilewright.dsl.expr import Expr, Stmt, Var, expect, find, substitute, variables

_PREFETCH_LOCALITY = {1: 3, 2: 2}


class Plan:
    """The schedule of one parallel region. Place a stage before marking its loops."""

    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self.threads = 1
        self.axis_of: dict[Var, Axis] = {}
        self.lanes: dict[Axis, int] = {}
        self.weights: dict[Axis, Sequence[int]] = {}
        self.vector_loops: set[Var] = set()
        self.prologues: dict[Var, list[Stmt]] = {}
        self.conditions: dict[Var, Expr] = {}
        self.interiors: dict[Var, range] = {}
        self.intrinsics: list[TensorIntrinsic] = []
        self._schedule = s_tir.Schedule(stages.function(), enable_check=False)
        # Without TVM's checks of their arguments' types, which take half of the time of a plan.
        self._node = partial(s_tir.Schedule.get.__wrapped__, self._schedule)
        self._around = partial(s_tir.Schedule.get_loops.__wrapped__, self._schedule)
        self._blocks = {stage: self._schedule.get_sblock(stage.name) for stage in stages.in_order}
        self._loops = {stage: self._find_loops(block) for stage, block in self._blocks.items()}
        self.tensorized: dict[Stage, TensorIntrinsic] = {}
        self._sites: dict[InferredStage, tuple[Stage, Axis]] = {}
        self._stores: dict[InferredStage, tuple[Stage, Axis | None]] = {}

    def reorder(self, stage: Stage, *axes: Axis) -> None:
        """Nest these of a stage's loops in this order, outermost first."""
        now = [axis for axis in self._order(stage) if axis in axes] if axes[1:] else axes
        if moved := [axis for axis, there in zip(axes, now, strict=True) if axis is not there]:
            self._schedule.reorder(*(self._loops[stage][axis] for axis in moved))

    def compute_at(self, producer: Stage, consumer: Stage, axis: Axis) -> None:
        """Make, at the top of each step of the consumer's loop, just what that step reads.

        for i: p[i] = ...              for i:
        for i: c[i] = f(p[i])    ->        p = ...;  c[i] = f(p)

        For a stage with dimensions of its own, the bounds are inferred from every read of it, all
        of which must lie inside that loop. The box has one size at every step: where it would
        cross an end of the tensor it is shifted inwards, and some elements are computed twice.
        An index that is data needs the whole of its dimension.

        for y: p[y] = ...                         for y:
        for y: c[y] = p[y] + p[y + 2]    ->           for i in range(3): p[i] = ...
                                                      c[y] = p[0] + p[2]
        """
        if isinstance(producer, InferredStage):
            self._sites[producer] = consumer, axis
            return
        block = self._blocks[producer]
        self._schedule.compute_at(block, self._loops[consumer][axis], preserve_unit_loops=True)
        self._loops[producer] = self._find_loops(block)

    def store_at(self, producer: Stage, consumer: Stage, axis: Axis | None = None) -> None:
        """Keep a stage's values for a whole step of this loop, or with no axis for all the loops.

        The stage then slides along the loop that it is computed at, further in: each step computes
        only what the one before did not, in storage that is folded to a power of two. It carries on
        across the loops just outside that one which come from the same split.

        for yo:                                   for yo:
            for yi:                                   for yi:
                p[0:3] = ...             ->               p[(y + 2) % 4] = ...   # all 3 if yi == 0
                c[y] = p[0] + p[2]                        c[y] = p[y % 4] + p[(y + 2) % 4]
        """
        assert isinstance(producer, InferredStage)
        self._stores[producer] = consumer, axis

    def keep_in_registers(self, *stages: Stage) -> None:
        """Hold these stages' values in registers. Unroll or vectorize every loop over them."""
        for stage in stages:
            self._schedule.set_scope(self._blocks[stage], 0, "local")

    def storage_align(self, stage: Stage, axis: Axis, line: int) -> None:
        """Put steps of an axis an odd number of `line` elements apart, to spread cache sets."""
        position = stage.held.index(axis)
        self._schedule.storage_align(self._blocks[stage], 0, position, 2 * line, line)

    def parallelize(self, stage: Stage, axes: Iterable[Axis], threads: int) -> None:
        """Share these, the outermost loops, among threads: each takes one run of their steps."""
        self.threads = max(self.threads, threads)
        for axis in axes:
            self._schedule.parallel(self._loops[stage][axis])

    def weigh(self, stage: Stage, axis: Axis, weights: Sequence[int]) -> None:
        """Give the work in each step of the outermost shared loop, as positive whole numbers.

        Threads then take runs of equal work, rather than of equal length.
        """
        self.weights[axis] = weights

    def unroll(self, stage: Stage, *axes: Axis) -> None:
        """Replace each loop by a copy of its body for every step, if its extent is constant."""
        for axis in axes:
            self._schedule.unroll(self._loops[stage][axis])

    def peel(self, stage: Stage, axis: Axis, interior: range) -> None:
        """Unroll the steps before and after `interior`, in a loop whose length is constant."""
        self.interiors[self._node(self._loops[stage][axis]).loop_var] = interior

    def vectorize(self, stage: Stage, axis: Axis, lanes: int | None = None) -> None:
        """Run an innermost loop of any length `lanes` steps at a time (default: a register).

        The last vector is masked. A reduced axis keeps a partial result in each lane.
        """
        loop = self._loops[stage][axis]
        if lanes is not None:
            self.lanes[axis] = lanes
        if stage.held and axis not in stage.held:
            self.vector_loops.add(self._node(loop).loop_var)
        else:
            self._schedule.vectorize(loop)

    def tensorize(self, stage: Stage, intrinsic: TensorIntrinsic) -> None:
        """Replace a stage's innermost loops by an intrinsic. They must compute what it means.

        for k, lane: c[lane] += a[k] * b[k, lane]    ->    for k: intrinsic(c, a[k], b[k])

        Its operands are stages, so an input goes through `cache_read` first. Those that are kept
        in registers have the scope "local", and the others "global".
        """
        self.tensorized[stage] = intrinsic
        self.intrinsics.append(intrinsic)
        if intrinsic.store:
            following = self.stages.in_order[self.stages.in_order.index(stage) + 1]
            self.tensorized[following] = intrinsic.store

    def prefetch(self, stage: Stage, axis: Axis, elements: Sequence[Expr], level: int = 1) -> None:
        """At each step of a loop, ask for the cache lines of some elements. They may not exist."""
        loop, loads = self._inside(stage, axis, elements)
        hint = (0, _PREFETCH_LOCALITY[level], 1)
        for load in loads:
            request = tirx.call_llvm_intrin("void", "llvm.prefetch", tirx.address_of(load), *hint)
            self.prologues.setdefault(loop, []).append(tirx.Evaluate(request))

    def skip_unless(self, stage: Stage, axis: Axis, condition: Expr | None) -> None:
        """Leave out the steps of a reduction's loop that would add nothing."""
        if condition is not None:
            loop, [self.conditions[loop]] = self._inside(stage, axis, [condition])

    @cached_property
    def placements(self) -> list[Placement]:
        """Where the stages with inferred bounds go, once every step has been taken."""
        sites = {window: self._path(*site) for window, site in self._sites.items()}
        stored = {
            w: len(self._path(s, axis)) if axis else 0 for w, (s, axis) in self._stores.items()
        }
        return infer(self.stages, sites, stored) if sites else []

    @cached_property
    def module(self) -> tvm.IRModule:
        """The scheduled IR. These last rewrites hide loops from every other step."""
        self.placements  # noqa: B018 - it looks at those loops
        for stage in self.stages.in_order:
            if stage.held and len(stage.held) < len(stage.axes):
                self._split_off_start(stage)
        for stage, intrinsic in self.tensorized.items():
            axis = stage.axes[-len(intrinsic.loops)]
            self._schedule.tensorize(self._loops[stage][axis], intrinsic.register())
        return expect(self._schedule.mod, tvm.IRModule)

    def _split_off_start(self, stage: Stage) -> None:
        outermost = next(a for a in self._order(stage) if a in stage.axes and a not in stage.held)
        block = self._schedule.decompose_reduction(
            self._blocks[stage], self._loops[stage][outermost]
        )
        loops = self._find_loops(block, stage.held)
        if stage in self.tensorized:
            if start := self.tensorized[stage].start:
                self._schedule.tensorize(loops[stage.held[-len(start.loops)]], start.register())
            else:
                self.vector_loops.add(self._node(loops[stage.held[-1]]).loop_var)

    def _inside(self, stage: Stage, axis: Axis, values: Sequence[Expr]) -> tuple[Var, list[Expr]]:
        """A loop's variable, and values as they are at the top of that loop's body."""
        outer = self._order(stage)
        outer = outer[: outer.index(axis) + 1]
        loops = {a.var: self._node(self._loops[stage][a]).loop_var for a in outer}
        return loops[axis.var], [substitute(self.stages.located(v, outer), loops) for v in values]

    def _path(self, stage: Stage, axis: Axis | None = None) -> Path:
        """The loops around a stage, down to an axis, with those that a window is to be moved to."""
        order = self._order(stage)
        order = order[: order.index(axis) + 1] if axis else order
        own = tuple((self._node(self._loops[stage][a]).loop_var, a) for a in order)
        for window, site in self._sites.items():
            if order[0] in window.axes:
                return self._path(*site) + own
        return own

    def _order(self, stage: Stage) -> list[Axis]:
        """The axes of all the loops around a stage, outermost first."""
        loops = (self._node(loop) for loop in self._around(self._blocks[stage]))
        axes = (self.axis_of.get(loop.loop_var) for loop in loops)
        return list(dict.fromkeys(axis for axis in axes if axis is not None))

    def _find_loops(self, block: Any, axes: Sequence[Axis] | None = None) -> dict[Axis, Any]:
        """The outermost loop of each axis around a block, going by what its axes are bound to."""
        loops = self._around(block)
        nodes = [self._node(loop) for loop in loops]
        inner = self._node(block)
        realize = next(r for r in find(nodes[-1], s_tir.SBlockRealize) if r.block.same_as(inner))
        axes = axes or [self.stages.axis_of[iterator.var] for iterator in inner.iter_vars]
        for axis, binding in zip(axes, realize.iter_values, strict=True):
            for var in variables(binding):
                self.axis_of.setdefault(var, axis)
        found: dict[Axis, Any] = {}
        for loop, node in zip(loops, nodes, strict=True):
            if node.loop_var in self.axis_of:
                found.setdefault(self.axis_of[node.loop_var], loop)
        return found
