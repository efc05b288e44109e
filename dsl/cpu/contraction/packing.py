"""B as packed K groups: gathered from its own layout, or read from panels packed beforehand.

A packed K group is the values that one lane of the instruction takes, side by side in a word.
Packed B is [set][panel][taps...][step][column] words, a panel being one register tile wide, so that
the inner loop reads it in one stream. Columns and steps past the end hold zeros. For a tile in
vector registers, the K groups of one instruction lie together in each column.

Values narrower than the instruction's may stay compressed: a word then holds `ratio` groups,
interleaved so that group u is the low bits of each value's place in `word >> u * bits`.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from math import prod

from tvm import tirx

from tilewright.dsl.cpu.codecs import decode, encode
from tilewright.dsl.cpu.contraction.groups import PackedGroups
from tilewright.dsl.cpu.contraction.iteration import IterationSpace
from tilewright.dsl.cpu.contraction.operand import Operand
from tilewright.dsl.cpu.dims import Axis
from tilewright.dsl.cpu.intrinsics.nibbles import NIBBLES_TO_BF16, to_bf16_pair
from tilewright.dsl.cpu.intrinsics.vector import word_transpose
from tilewright.dsl.cpu.intrinsics.words import element_type, field_of, value_of, word_of, word_type
from tilewright.dsl.cpu.memory import Buffer
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stage, Stages
from tilewright.dsl.expr import Expr, Load, all_of, cast, guarded, let
from tilewright.problems.dtypes import DType
from tilewright.targets.instructions import BF16, F16
from tilewright.targets.sizes import ceil_div, round_up


def gathered(op: IterationSpace, b: Operand, k_group: Axis, lane: Axis, ratio: int = 1) -> Expr:
    """The packed K group at a position, from B's own layout; zeros past either end."""
    k_pack, type = op.mma.k_pack, b.factor.type
    value, bits = b.value(), b.type.bits
    if ratio > 1:
        assert type is not None
        value, bits = cast(b.element(), "int32") + b.shift, type.bits
    steps = (u * k_pack + d for d in range(k_pack) for u in range(ratio))
    fields = [guarded(k_group.inside(step), op.further(value, step)) for step in steps]
    return guarded(lane.inside(), word_of(fields, bits))


class TransposedB:
    """Packed K groups from a B that lies along K: a square at a time, transposed in registers."""

    def __init__(
        self,
        stages: Stages,
        op: IterationSpace,
        b: Operand,
        outer: Sequence[Axis],
        k_group: Axis,
        lane: Axis,
    ) -> None:
        assert k_group.parent is not None
        self._op, self._lane = op, lane
        self._element = k_group.parent.lanes("e")
        inside = all_of([lane.inside(), self._element.inside()])
        self._rows = stages.stage(
            "b_rows", [*outer, lane, self._element], guarded(inside, b.value())
        )
        k_pack = op.mma.k_pack
        values = [self._rows({self._element: k_group.var * k_pack + d}) for d in range(k_pack)]
        self.k_groups = stages.stage(
            "b_transposed", [*outer, k_group, lane], word_of(values, b.type.bits)
        )

    def place(self, plan: Plan, consumer: Stage, axis: Axis) -> None:
        plan.compute_at(self.k_groups, consumer, axis)
        plan.compute_at(self._rows, self.k_groups, self.k_groups.axes[-3])
        plan.keep_in_registers(self._rows, self.k_groups)
        plan.unroll(self._rows, self._lane)
        plan.vectorize(self._rows, self._element, self._element.extent)
        plan.tensorize(self.k_groups, word_transpose(self._op.mma, self._op.mma.n))


class PackedB:
    """The panels, in memory reserved at `scope`, and the sums of their columns where needed."""

    def __init__(self, op: IterationSpace, width: int, ratio: int, scope: str) -> None:
        self.op, self.width, self.ratio = op, width, ratio
        mma = op.mma
        self._step = mma.k_pack * ratio
        self.steps = ceil_div(round_up(op.k.length, mma.k_pack * mma.k_groups), self._step)
        panels = [op.weight_sets.dim.length, ceil_div(op.n.length, width)]
        self._together = [mma.k_groups] if mma.in_vectors and ratio == 1 else []
        steps = self.steps // prod(self._together)
        shape = [*panels, *(tap.extent for tap in op.taps), steps, width, *self._together]
        self.type = "int32" if ratio > 1 else word_type(mma)
        self._panels = op.memory.reserve("panels", shape, self.type, scope)
        self.groups = PackedGroups(op, width, scope)
        self._sums: Buffer | None = None
        if op.a.zero is not None:
            shape = [*panels, *self._kinds_of_sum(), width]
            self._sums = op.memory.reserve(
                "column_sums", shape, element_type(mma.accumulator), scope
            )

    def _kinds_of_sum(self) -> list[int]:
        return [ceil_div(self.op.k.bound, self.op.group or self.op.k.bound)]

    def centred_sum(self, group: Expr, zero: Expr | None) -> Expr:
        """The sum of the current column's values, each less the weights' zero point."""
        column = self._sum_at(self.op.weight_set(), group)
        return column if zero is None else column - zero * (self.op.group or self.op.pattern.k.size)

    def stored(self, weight_set: Expr) -> Load:
        """The packed element that holds the current position."""
        n, k = self.op.n.index, self.op.k.index
        taps = (tap.dim.index for tap in self.op.taps)
        step = k // (self._step * prod(self._together))
        within = (k // self._step % count for count in self._together)
        at = [weight_set, n // self.width, *taps, step, n % self.width, *within]
        return tirx.BufferLoad(self._panels, at)

    def k_group(self, weight_set: Expr) -> Expr:
        """The packed K group at the current position."""
        bits, mma, type = self.stored(weight_set), self.op.mma, self.op.b.factor.type
        if self.ratio == 1:
            return bits
        assert type is not None
        shift = cast(self.op.k.index // mma.k_pack % self.ratio * type.bits, "int32")
        if mma.k_pack == 1:
            return cast(decode(type, field_of(bits, shift, type.bits)), word_type(mma))
        if mma.b == BF16:
            if type in NIBBLES_TO_BF16:
                return NIBBLES_TO_BF16[type](bits >> shift)
            return let(bits >> shift, lambda bits: to_bf16_pair(type, bits))
        if mma.b == F16:
            pair = (decode(type, field_of(bits, shift + at, type.bits)) for at in (0, 16))
            return word_of([encode(DType.F16, value) for value in pair], 16)
        signed = type in (DType.S8, DType.S4) and not self.op.b.shift
        places = range(0, 32, mma.b.bits)
        if signed:
            return word_of(
                [field_of(bits, shift + at, type.bits, True) for at in places], mma.b.bits
            )
        return (bits >> shift) & sum((1 << type.bits) - 1 << at for at in places)

    def _sum_at(self, weight_set: Expr, *kind: Expr) -> Load:
        assert self._sums is not None
        n = self.op.n.index
        return tirx.BufferLoad(self._sums, [weight_set, n // self.width, *kind, n % self.width])

    def regions(self, threads: int) -> list[Plan]:
        sums = [] if self._sums is None else [self._add_up(threads)]
        return [self._pack(threads), *sums, *self.groups.regions(self._columns(), threads)]

    def word(self, b: Operand, k_group: Axis, lane: Axis) -> Expr:
        """What is packed at a position."""
        return gathered(self.op, b, k_group, lane, self.ratio)

    def _columns(self) -> tuple[Axis, Axis, Axis, Axis]:
        w, lanes = self.width, self.op.mma.n
        block, panel, vector = self.op.n.split("nt", no=w, nt=w, v=lanes)
        return block, panel, vector, vector.lanes()

    def _pack(self, threads: int) -> Plan:
        op, b = self.op, self.op.weights_by_set()
        stages, sets = Stages(op.memory), op.weight_sets
        block, panel, vector, lane = self._columns()
        transposed = None
        transposing = self.ratio == 1 and b.lies_along(op.k)
        count = op.mma.n if transposing else ceil_div(op.mma.k_groups, self.ratio)
        (square,) = op.k.split("s", s=self._step * count)
        k_group = square.within("u", self._step, grain=ceil_div(op.mma.k_groups, self.ratio))
        outer = [sets, block, panel, *op.taps, square, vector]
        if transposing:
            transposed = TransposedB(stages, op, b, outer, k_group, lane)
        value = transposed.k_groups() if transposed else self.word(b, k_group, lane)
        place = self.stored(sets.dim.index)
        store = stages.output(
            "pack", [*outer, k_group, lane], tirx.BufferStore(self._panels, value, place.indices)
        )

        plan = Plan(stages)
        plan.parallelize(store, [sets, block], threads)
        plan.unroll(store, k_group if transposed else vector)
        plan.vectorize(store, lane, op.mma.n)
        if transposed:
            transposed.place(plan, store, vector)
        return plan

    def _add_up(self, threads: int) -> Plan:
        op, mma = self.op, self.op.mma
        stages, sets = Stages(op.memory), op.weight_sets
        block, panel, vector, lane = self._columns()
        length = op.group or round_up(op.k.bound, mma.k_pack)
        group, step = op.k.split(g=length, s=mma.k_pack)

        def total(k_group: Expr) -> Expr:
            bits, signed = mma.b.bits, mma.b.kind == "int"
            values = [field_of(k_group, at * bits, bits, signed) for at in range(mma.k_pack)]
            return reduce(operator.add, (value_of(mma.b, value) for value in values))

        k_group = self.k_group(sets.dim.index)
        term = k_group if mma.k_pack == 1 else let(k_group, total)
        held = [sets, block, panel, group, vector, lane]
        sums = stages.reduction(
            "sums", [*held[:4], *op.taps, step, *held[4:]], [*op.taps, step], term
        )
        place = self._sum_at(sets.dim.index, group.var)
        store = stages.output("keep", held, tirx.BufferStore(place.source, sums(), place.indices))

        plan = Plan(stages)
        plan.compute_at(sums, store, group)
        plan.parallelize(store, [sets, block], threads)
        for stage in (sums, store):
            plan.vectorize(stage, lane, op.mma.n)
        return plan
