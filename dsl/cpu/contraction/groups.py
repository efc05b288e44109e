"""Scales and zero points of groups of weights, packed as the weights are.

In their own layout, those of one panel lie a whole row apart for each group: the hardware does not
prefetch that, and they crowd into a few cache sets. Packed, they are [set][panel][group][column],
in their own type, a 4-bit one taking a byte.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import tvm_ffi
from tvm import tirx

from tilewright.dsl.cpu.codecs import carrier, decode
from tilewright.dsl.cpu.contraction.iteration import IterationSpace
from tilewright.dsl.cpu.dims import Axis
from tilewright.dsl.cpu.memory import Buffer
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stages
from tilewright.dsl.expr import (
    Expr,
    Load,
    Tensor,
    Var,
    guarded,
    map_reads,
    reads_in,
    substitute,
    variables,
)
from tilewright.targets.sizes import ceil_div


class _Packed(NamedTuple):
    name: str
    at: list[Expr]
    held: Buffer
    run: int


class PackedGroups:
    def __init__(self, op: IterationSpace, width: int, scope: str) -> None:
        self._op, self._width, self._scope = op, width, scope
        self._packed: list[_Packed] = []
        for value in (op.pattern.b.scale, op.pattern.b.zero):
            if value is not None:
                self.add(value)

    def add(self, value: Expr, avoiding: Collection[Var] = ()) -> None:
        """Pack what a value reads by column and group, unless data or these variables index it."""
        op, pattern = self._op, self._op.pattern
        for tensor, at in reads_in(value):
            used, run = variables(at), pattern.run_of(*at)
            is_plain = used.isdisjoint(avoiding) and not any(map(reads_in, at))
            is_grouped = is_plain and run and pattern.n.extents.keys() & used
            if is_grouped and tensor.name in pattern.problem.constants:
                type = op.memory.specs[tensor.name].type
                if type.bits <= 32 and not self._found(tensor, substitute(at, op.b.at)):
                    panels, groups = ceil_div(op.n.bound, self._width), ceil_div(op.k.bound, run)
                    shape = [op.weight_sets.extent, panels, groups, self._width]
                    name = f"packed_{tensor.name}"
                    held = op.memory.reserve(name, shape, carrier(type), self._scope)
                    self._packed.append(_Packed(tensor.name, at, held, run))

    def read(self, value: Expr) -> Expr:
        """The same value, from the packed copies."""

        def packed(tensor: Tensor, at: list[Expr]) -> Expr | None:
            if not (found := self._found(tensor, at)):
                return None
            element = self._element(found, self._op.weight_set())
            return decode(self._op.memory.specs[tensor.name].type, element)

        return map_reads(value, packed)

    def _found(self, tensor: Tensor, at: list[Expr]) -> _Packed | None:
        named = (each for each in self._packed if each.name == tensor.name)
        same = (e for e in named if tvm_ffi.structural_equal(substitute(e.at, self._op.b.at), at))
        return next(same, None)

    def regions(self, columns: Sequence[Axis], threads: int) -> list[Plan]:
        """`columns` are the axes of a block, its one panel, and that panel's vectors and lanes."""
        return [self._pack(each, columns, threads) for each in self._packed]

    def _element(self, packed: _Packed, weight_set: Expr) -> Load:
        held, run = packed.held, packed.run
        n, k = self._op.n.index, self._op.k.index
        return tirx.BufferLoad(held, [weight_set, n // self._width, k // run, n % self._width])

    def _pack(self, packed: _Packed, columns: Sequence[Axis], threads: int) -> Plan:
        op, (block, panel, vector, lane) = self._op, columns
        name, at, held, run = packed
        stages, sets = Stages(op.memory), op.weight_sets
        bits = op.memory.bits(name, [substitute(i, op.weights_by_set().at) for i in at])
        place = self._element(packed, sets.dim.index).indices
        axes = [sets, block, panel, *op.k.split(g=run), vector, lane]
        store = stages.output(
            "pack", axes, tirx.BufferStore(held, guarded(lane.inside(), bits), place)
        )
        plan = Plan(stages)
        plan.parallelize(store, [sets, block], threads)
        plan.vectorize(store, lane, op.mma.n)
        return plan
