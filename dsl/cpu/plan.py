"""The named steps of a CPU schedule: `s_tir.Schedule`, addressed by stages and axes."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from tvm import s_tir, tirx

from tilewright.dsl.cpu.dims import Axis
from tilewright.dsl.cpu.intrinsics.tensor import TensorIntrinsic
from tilewright.dsl.cpu.stages import Stage, Stages
from tilewright.dsl.expr import Expr, Stmt, Var, find, substitute, variables

_PREFETCH_LOCALITY = {1: 3, 2: 2}


class Plan:
    """The schedule of one phase. Place a stage before marking its loops."""

    def __init__(self, nest: Stages) -> None:
        self.nest = nest
        self.threads = 1
        self.axis_of: dict[Var, Axis] = {}
        self.lanes: dict[Axis, int] = {}
        self.vector_loops: set[Var] = set()
        self.prologues: dict[Var, list[Stmt]] = {}
        self.conditions: dict[Var, Expr] = {}
        self.interiors: dict[Var, range] = {}
        self.intrinsics: list[TensorIntrinsic] = []
        self._schedule = s_tir.Schedule(nest.function(), enable_check=False)
        self._blocks = {stage: self._schedule.get_sblock(stage.name) for stage in nest.stages}
        self._loops = {stage: self._find_loops(block) for stage, block in self._blocks.items()}
        self._tensorized: dict[Stage, TensorIntrinsic] = {}

    def reorder(self, stage: Stage, *axes: Axis) -> None:
        """Nest these of a stage's loops in this order, outermost first."""
        now = [axis for axis in self._order(stage) if axis in axes] if axes[1:] else axes
        if moved := [axis for axis, there in zip(axes, now, strict=True) if axis is not there]:
            self._schedule.reorder(*(self._loops[stage][axis] for axis in moved))

    def compute_at(self, producer: Stage, consumer: Stage, axis: Axis) -> None:
        """Make, at the top of each step of the consumer's loop, just what that step reads.

        for i: p[i] = ...              for i:
        for i: c[i] = f(p[i])    ->        p = ...;  c[i] = f(p)
        """
        block = self._blocks[producer]
        self._schedule.compute_at(block, self._loops[consumer][axis], preserve_unit_loops=True)
        self._loops[producer] = self._find_loops(block)

    def keep_in_registers(self, *stages: Stage) -> None:
        """Every loop over the axes that they still hold must be unrolled or vectorized."""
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

    def unroll(self, stage: Stage, *axes: Axis) -> None:
        for axis in axes:
            self._schedule.unroll(self._loops[stage][axis])

    def peel(self, stage: Stage, axis: Axis, interior: range) -> None:
        """Unroll the steps before and after `interior`, in a loop whose length is constant."""
        self.interiors[self._schedule.get(self._loops[stage][axis]).loop_var] = interior

    def vectorize(self, stage: Stage, axis: Axis, lanes: int | None = None) -> None:
        """Run an innermost loop of any length `lanes` steps at a time (default: a register).

        The last vector is masked. A reduced axis keeps a partial result in each lane.
        """
        loop = self._loops[stage][axis]
        if lanes is not None:
            self.lanes[axis] = lanes
        if stage.held and axis not in stage.held:
            self.vector_loops.add(self._schedule.get(loop).loop_var)
        else:
            self._schedule.vectorize(loop)

    def tensorize(self, stage: Stage, intrinsic: TensorIntrinsic) -> None:
        """Replace a stage's innermost loops by an intrinsic. TVM checks that they mean it."""
        self._tensorized[stage] = intrinsic
        self.intrinsics.append(intrinsic)
        if intrinsic.store:
            following = self.nest.stages[self.nest.stages.index(stage) + 1]
            self._tensorized[following] = intrinsic.store

    def prefetch(self, stage: Stage, axis: Axis, elements: Sequence[Expr], level: int = 1) -> None:
        """At each step of a loop, ask for the cache lines of some elements. They may not exist."""
        loop, loads = self._inside(stage, axis, elements)
        hint = (0, _PREFETCH_LOCALITY[level], 1)
        for load in loads:
            request = tirx.call_llvm_intrin("void", "llvm.prefetch", tirx.address_of(load), *hint)
            self.prologues.setdefault(loop, []).append(tirx.Evaluate(request))

    def skip_unless(self, stage: Stage, axis: Axis, condition: Expr) -> None:
        """Leave out the steps of a reduction's loop that would add nothing."""
        loop, [self.conditions[loop]] = self._inside(stage, axis, [condition])

    @cached_property
    def module(self) -> Any:
        """The scheduled IR. These last rewrites hide loops from every other step."""
        for stage in self.nest.stages:
            if stage.held and len(stage.held) < len(stage.axes):
                self._split_off_start(stage)
        for stage, intrinsic in self._tensorized.items():
            axis = stage.axes[-len(intrinsic.loops)]
            self._schedule.tensorize(self._loops[stage][axis], intrinsic.register())
        return self._schedule.mod

    def _split_off_start(self, stage: Stage) -> None:
        outermost = next(a for a in self._order(stage) if a in stage.axes and a not in stage.held)
        block = self._schedule.decompose_reduction(
            self._blocks[stage], self._loops[stage][outermost]
        )
        loops = self._find_loops(block, stage.held)
        if stage in self._tensorized:
            if start := self._tensorized[stage].start:
                self._schedule.tensorize(loops[stage.held[-len(start.loops)]], start.register())
            else:
                self.vector_loops.add(self._schedule.get(loops[stage.held[-1]]).loop_var)

    def _inside(self, stage: Stage, axis: Axis, values: Sequence[Expr]) -> tuple[Var, list[Expr]]:
        """A loop's variable, and values as they are at the top of that loop's body."""
        outer = self._order(stage)
        outer = outer[: outer.index(axis) + 1]
        loops = {a.var: self._schedule.get(self._loops[stage][a]).loop_var for a in outer}
        return loops[axis.var], [substitute(self.nest.located(v, outer), loops) for v in values]

    def _order(self, stage: Stage) -> list[Axis]:
        """The axes of all the loops around a stage, outermost first."""
        loops = (self._schedule.get(loop) for loop in self._schedule.get_loops(self._blocks[stage]))
        axes = (self.axis_of.get(loop.loop_var) for loop in loops)
        return list(dict.fromkeys(axis for axis in axes if axis is not None))

    def _find_loops(self, block: Any, axes: Sequence[Axis] | None = None) -> dict[Axis, Any]:
        """The outermost loop of each axis around a block, going by what its axes are bound to."""
        loops = self._schedule.get_loops(block)
        nodes = [self._schedule.get(loop) for loop in loops]
        inner = self._schedule.get(block)
        realize = next(r for r in find(nodes[-1], s_tir.SBlockRealize) if r.block.same_as(inner))
        axes = axes or [self.nest.axis_of[iterator.var] for iterator in inner.iter_vars]
        for axis, binding in zip(axes, realize.iter_values, strict=True):
            for var in variables(binding):
                self.axis_of.setdefault(var, axis)
        found: dict[Axis, Any] = {}
        for loop, node in zip(loops, nodes, strict=True):
            if node.loop_var in self.axis_of:
                found.setdefault(self.axis_of[node.loop_var], loop)
        return found
