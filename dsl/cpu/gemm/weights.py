"""The right operand as words: gathered from its own layout, or from panels packed beforehand.

Packed weights are [set][panel][taps...][step][column] words, a panel being one register tile wide,
so that the inner loop reads them in one stream. Columns and steps past the end hold zeros.

Weights narrower than the instruction's codes stay compressed: a word then holds `ratio` operand
words, interleaved so that word u is the low bits of each code's place in `word >> u * bits`.
"""

import operator
from collections.abc import Sequence
from functools import reduce

from tvm import tirx

from tilewright.dsl.cpu.codecs import decode
from tilewright.dsl.cpu.dims import Axis, Dim
from tilewright.dsl.cpu.gemm.frame import IterationSpace
from tilewright.dsl.cpu.gemm.groups import PackedGroups
from tilewright.dsl.cpu.gemm.operand import Operand
from tilewright.dsl.cpu.intrinsics.nibbles import NIBBLES_TO_BF16, to_bf16_pair
from tilewright.dsl.cpu.intrinsics.vector import word_transpose
from tilewright.dsl.cpu.intrinsics.words import code_type, field_of, value_of, word_of, word_type
from tilewright.dsl.cpu.memory import Buffer
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stage, Stages
from tilewright.dsl.expr import Expr, all_of, cast, guarded, let, stride_of
from tilewright.problems.dtypes import DType
from tilewright.targets.instructions import BF16
from tilewright.targets.sizes import ceil_div, round_up


def lies_along(operand: Operand, dim: Dim) -> bool:
    """Whether the next element along a dimension is the next in memory."""
    if operand.factor.type is None or operand.factor.type.bits < 8 or dim.size == 1:
        return False
    return stride_of(operand.element().indices[0], dim.index) == 1


def gathered_word(
    frame: IterationSpace, right: Operand, word: Axis, lane: Axis, ratio: int = 1
) -> Expr:
    """The word at a position, from the weights' own layout; zeros past either end."""
    depth, type = frame.mma.k_pack, right.factor.type
    code, bits = right.codes(), right.code.bits
    if ratio > 1:
        assert type is not None
        code, bits = cast(right.element(), "int32") + right.shift, type.bits
    steps = (u * depth + d for d in range(depth) for u in range(ratio))
    fields = [guarded(word.inside(step), frame.further(code, step)) for step in steps]
    return guarded(lane.inside(), word_of(fields, bits))


class Transposed:
    """Words from weights that lie along the depth: a square at a time, turned in registers."""

    def __init__(
        self,
        nest: Stages,
        frame: IterationSpace,
        right: Operand,
        outer: Sequence[Axis],
        word: Axis,
        lane: Axis,
    ) -> None:
        assert word.parent is not None
        self._frame, self._word, self._lane = frame, word, lane
        self._element = word.parent.lanes("e")
        inside = all_of([lane.inside(), self._element.inside()])
        self._rows = nest.stage(
            "wei_rows", [*outer, lane, self._element], guarded(inside, right.codes())
        )
        depth = frame.mma.k_pack
        codes = [self._rows({self._element: word.var * depth + d}) for d in range(depth)]
        self.words = nest.stage("wei_turned", [*outer, word, lane], word_of(codes, right.code.bits))

    def place(self, plan: Plan, consumer: Stage, axis: Axis) -> None:
        plan.compute_at(self.words, consumer, axis)
        plan.compute_at(self._rows, self.words, self.words.axes[-3])
        plan.keep_in_registers(self._rows, self.words)
        plan.unroll(self._rows, self._lane)
        plan.vectorize(self._rows, self._element, self._element.extent)
        plan.tensorize(self.words, self._word, word_transpose(self._frame.mma, self._frame.lanes))


class PackedWeights:
    """The panels, in memory reserved at `base`, and the sums of their columns where needed."""

    def __init__(self, frame: IterationSpace, width: int, ratio: int, base: str) -> None:
        self.frame, self.width, self.ratio = frame, width, ratio
        dot = frame.mma
        self._step = dot.k_pack * ratio
        self.steps = ceil_div(round_up(frame.k.bound, dot.k_pack * dot.k_groups), self._step)
        panels = [frame.weight_sets.extent, ceil_div(frame.n.bound, width)]
        shape = [*panels, *(tap.extent for tap in frame.taps), self.steps, width]
        self.type = "int32" if ratio > 1 else word_type(dot)
        self._words = frame.memory.reserve("panels", shape, self.type, base)
        self.groups = PackedGroups(frame, width, base)
        self._sums: Buffer = None
        if frame.a.zero is not None:
            shape = [*panels, *self._kinds_of_sum(), width]
            self._sums = frame.memory.reserve(
                "column_sums", shape, code_type(dot.accumulator), base
            )

    def _kinds_of_sum(self) -> list[int]:
        return [self.frame.groups()[0].extent]

    def centred_sum(self, group: Expr, zero: Expr | None) -> Expr:
        """The sum of the current column's codes, each less the weights' zero point."""
        column = self._sum_at(self.frame.weight_set(), group)
        return column if zero is None else column - zero * (self.frame.group or self.frame.terms)

    def stored(self, weight_set: Expr) -> Expr:
        """The packed word that holds the current position."""
        n, k = self.frame.n.index, self.frame.k.index
        taps = (tap.dim.index for tap in self.frame.taps)
        at = [weight_set, n // self.width, *taps, k // self._step, n % self.width]
        return tirx.BufferLoad(self._words, at)

    def word(self, weight_set: Expr) -> Expr:
        """The operand word at the current position."""
        word, dot, type = self.stored(weight_set), self.frame.mma, self.frame.b.factor.type
        if self.ratio == 1:
            return word
        assert type is not None
        shift = cast(self.frame.k.index // dot.k_pack % self.ratio * type.bits, "int32")
        if dot.k_pack == 1:
            return cast(decode(type, field_of(word, shift, type.bits)), word_type(dot))
        if dot.b == BF16:
            if type in NIBBLES_TO_BF16:
                return NIBBLES_TO_BF16[type](word >> shift)
            return let(word >> shift, lambda word: to_bf16_pair(type, word))
        signed = type in (DType.S8, DType.S4) and not self.frame.b.shift
        places = range(0, 32, dot.b.bits)
        if signed:
            return word_of(
                [field_of(word, shift + at, type.bits, True) for at in places], dot.b.bits
            )
        return (word >> shift) & sum((1 << type.bits) - 1 << at for at in places)

    def _sum_at(self, weight_set: Expr, *kind: Expr) -> Expr:
        n = self.frame.n.index
        return tirx.BufferLoad(self._sums, [weight_set, n // self.width, *kind, n % self.width])

    def phases(self, threads: int) -> list[Plan]:
        sums = [] if self._sums is None else [self._add_up(threads)]
        return [self._pack(threads), *sums, *self.groups.phases(self._columns(), threads)]

    def _columns(self) -> tuple[Axis, Axis, Axis, Axis]:
        w, lanes = self.width, self.frame.lanes
        block, panel, vector = self.frame.n.split("nt", no=w, nt=w, v=lanes)
        return block, panel, vector, vector.lanes()

    def _pack(self, threads: int) -> Plan:
        frame, right = self.frame, self.frame.weights_by_set()
        nest, sets = Stages(frame.memory), frame.weight_sets
        block, panel, vector, lane = self._columns()
        turned = None
        transposing = self.ratio == 1 and lies_along(right, frame.k)
        words = frame.lanes if transposing else ceil_div(frame.mma.k_groups, self.ratio)
        (square,) = frame.k.split("s", s=self._step * words)
        word = square.within("u", self._step, grain=ceil_div(frame.mma.k_groups, self.ratio))
        outer = [sets, block, panel, *frame.taps, square, vector]
        if transposing:
            turned = Transposed(nest, frame, right, outer, word, lane)
        value = turned.words() if turned else gathered_word(frame, right, word, lane, self.ratio)
        place = self.stored(sets.dim.index)
        store = nest.output(
            "pack", [*outer, word, lane], tirx.BufferStore(self._words, value, place.indices)
        )

        plan = Plan(nest)
        plan.parallelize(store, [sets, block], threads)
        plan.unroll(store, word if turned else vector)
        plan.vectorize(store, lane, frame.lanes)
        if turned:
            turned.place(plan, store, vector)
        return plan

    def _add_up(self, threads: int) -> Plan:
        frame, dot = self.frame, self.frame.mma
        nest, sets = Stages(frame.memory), frame.weight_sets
        block, panel, vector, lane = self._columns()
        length = frame.group or round_up(frame.k.bound, dot.k_pack)
        group, step = frame.k.split(g=length, s=dot.k_pack)

        def total(word: Expr) -> Expr:
            bits, signed = dot.b.bits, dot.b.kind == "int"
            codes = [field_of(word, at * bits, bits, signed) for at in range(dot.k_pack)]
            return reduce(operator.add, (value_of(dot.b, code) for code in codes))

        word = self.word(sets.dim.index)
        term = word if dot.k_pack == 1 else let(word, total)
        held = [sets, block, panel, group, vector, lane]
        sums = nest.reduction(
            "sums", [*held[:4], *frame.taps, step, *held[4:]], [*frame.taps, step], term
        )
        place = self._sum_at(sets.dim.index, group.var)
        store = nest.output("keep", held, tirx.BufferStore(self._sums, sums(), place.indices))

        plan = Plan(nest)
        plan.compute_at(sums, store, group)
        plan.parallelize(store, [sets, block], threads)
        for stage in (sums, store):
            plan.vectorize(stage, lane, frame.lanes)
        return plan
