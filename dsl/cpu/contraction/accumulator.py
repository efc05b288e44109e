"""The sums of a contraction: in registers over one group of K, then with zero points and scales.

Zero points leave the inner loop by sum((a - za)(b - zb)) = sum(ab) - zb sum(a) - za sum(b - zb).
Where zb is a number and there are groups, each group's sum starts from that second term.
"""

from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import takewhile

from tvm import tirx

from tilewright.dsl.cpu.codecs import bits_as
from tilewright.dsl.cpu.contraction.iteration import IterationSpace, Tile
from tilewright.dsl.cpu.contraction.reads import Read, ReadB
from tilewright.dsl.cpu.dims import Axis
from tilewright.dsl.cpu.intrinsics.amx import TileGrid
from tilewright.dsl.cpu.intrinsics.neon import block_mma
from tilewright.dsl.cpu.intrinsics.tensor import TensorIntrinsic
from tilewright.dsl.cpu.intrinsics.vector import vector_mma
from tilewright.dsl.cpu.intrinsics.words import element_type, product, value_of
from tilewright.dsl.cpu.math import fma
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stage
from tilewright.dsl.expr import (
    Expr,
    all_of,
    as_read,
    cast,
    guarded,
    index,
    type_of,
    variable,
    variables,
)
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.targets.instructions import TILE_REGISTERS
from tilewright.targets.sizes import round_up

_BIAS, _BIAS_BITS = 1.5 * 2**23, 0x4B400000
"""Adding an integer below 2^22 to the bits of this float adds it to the float too."""
_LONGEST_BIASED = 2048


class Accumulator(Stage):
    """The stage of the inner loop. After it comes `total`, which adds up groups and blocks of K.

    `value` is the finished sum, at the position of the axes that are `kept`.
    """

    destination: Expr | None = None
    """The element of the output that the current sum goes to, once that is known."""

    def __init__(self, op: IterationSpace, t: Tile, a: Read, b: ReadB) -> None:
        self.op, self.tile, self.a, self.b = op, t, a, b
        self._row_sums: Stage | None = None
        self._block: Stage | None = None
        loops, term = op.loops, product(op.mma, a.load(t), b.load(t))
        axes = (*t.outer, *t.steps, t.mi, t.ni, *t.row, *t.k_group, t.lane)
        held = tuple(axis for axis in axes if axis not in {*t.steps[1:], *t.k_group})
        super().__init__("acc", axes, held, loops.buffer_for("acc", held, term))
        self._start = self._first()
        loops.reduce_into(self, term, first=self._start)
        # Only a store takes sums out of tile registers.
        self.spilled = loops.stage("spilled", held, self()) if t.row else None
        self.kept = [axis for axis in held if axis not in (t.ko, t.g)]
        self.total, self.value = self._finished(self.spilled or self)

    def intrinsic(self, streaming: Read | None = None) -> TensorIntrinsic:
        """The instruction over this tile, for `tensorize`.

        On tile registers, the operand that is `streaming` is loaded so that it leaves L1 first.
        """
        mma, t = self.op.mma, self.tile
        if not t.row:
            return vector_mma(mma, mma.n)
        if mma.in_vectors:
            return block_mma(mma)
        hint = "a" if streaming is self.a else "b" if streaming is self.b else "none"
        return TileGrid(mma, t.mi.extent, t.ni.extent, hint).multiply

    def faults(self, loops: Mapping[Axis, str | None], in_registers: bool) -> Iterator[str]:
        """Tile registers are named by constants, and loaded in the order of the rows of sums."""
        t, name = self.tile, self.op.mma.name
        pair, height, width = f"{t.mi.name}, {t.ni.name}", t.mi.extent, t.ni.extent
        if not in_registers:
            yield f"{name} adds to registers: tensorize needs keep_in_registers({self.name})"
        if not self.op.mma.has_tile_registers:
            return
        if (needed := height * width + 1 + (width if height > 1 else 1)) > TILE_REGISTERS:
            yield (
                f"{height} x {width} tiles of sums and their operands take {needed} tile registers,"
                f" and there are {TILE_REGISTERS}; make {t.mt.name} or {t.nt.name} smaller"
            )
        if [axis for axis in loops if axis in t.order][-2:] != [t.mi, t.ni]:
            yield f"under {name}, the order must end in {pair}"
        if any(loops[axis] != "unrolled" and axis.extent > 1 for axis in (t.mi, t.ni)):
            yield f"{name} names its registers: tensorize needs unroll({self.name}, {pair})"

    def compute_at(self, p: Plan, consumer: Stage, axis: Axis) -> None:
        """Sum what one step of the consumer's loop reads, and place the operands within that."""
        t, total = self.tile, self.total
        outer = t.order[: t.order.index(t.level(axis)) + 1]
        if t.ko in outer and t.ko.extent > 1:
            raise UnsupportedError(
                f"a sum is complete only after the loop {t.ko.name}; {axis.name} is not outside it"
            )
        p.reorder(consumer, *(each for each in outer if each in consumer.axes))
        p.compute_at(total, consumer, outer[-1])
        p.reorder(total, *t.order[len(outer) : len(t.outer)])
        if block := self._block:
            p.compute_at(block, total, t.order[len(t.outer) - 1])
        for stage in (self.spilled, self):
            if stage and stage is not total:
                p.compute_at(stage, block or total, t.g)
        p.reorder(self, *t.order[len(t.outer) :])
        if self._row_sums:
            # Threads may share the blocks just inside that of the columns, so it lies within them.
            blocks = self.op.batch, *t.lo, t.mo, t.no
            *_, task = takewhile(lambda each: each in blocks, t.order[t.order.index(t.no) :])
            p.compute_at(self._row_sums, consumer, min(task, outer[-1], key=t.order.index))
            p.vectorize(self._row_sums, self._row_sums.axes[-1])
        for stage in (block, total):
            if stage and stage is not self.spilled:
                p.unroll(stage, t.mi, t.ni)
                p.vectorize(stage, t.lane, self.op.mma.n)
        if block:
            p.keep_in_registers(block)
        if self.spilled:
            p.unroll(self.spilled, t.mi, t.ni)
        self.a.place(p, t, self)
        self.b.place(p, t, self)

    @property
    def _starts_centred(self) -> bool:
        op = self.op
        is_shifted = op.b.factor.type is DType.S4 and op.b.shift and op.b.factor.zero is None
        return bool(is_shifted and op.group and op.a.zero is None and not self.tile.row)

    @property
    def _is_biased(self) -> bool:
        """Whether a group's sum starts from `_BIAS_BITS`, which saves converting it to a float. The
        scale of B must be so short that its product with the bias is exact."""
        op = self.op
        found = None if op.b.scale is None else as_read(op.b.scale)
        is_short = found and op.memory.specs[found[0].name].type.bits <= 16
        is_grouped = op.k.index in variables([op.b.scale]) and op.group <= _LONGEST_BIASED
        return bool(self._starts_centred and is_short and is_grouped)

    def _first(self) -> Expr | None:
        if not self._starts_centred:
            return None
        t, bias = self.tile, tirx.const(_BIAS_BITS * self._is_biased, "int32")
        return self._row_sum(t.ko.var * t.g.extent + t.g.var, -self.op.b.shift, bias)

    def _finished(self, sums: Stage) -> tuple[Stage, Expr]:
        """Zero points and scales that change along K go with each group, and the others last."""
        op, t = self.op, self.tile
        overlap = self.a.overlap
        moved = {} if overlap is None else {t.row[0]: (t.row[0].var + overlap) % op.mma.m}
        term: Expr = sums(moved)
        scales = [scale for scale in (op.a.scale, op.b.scale) if scale is not None]
        grouped = [scale for scale in scales if op.k.index in variables(scale)]
        if self._is_biased:
            *others, own = grouped
            scale = self._per_lane(own, "float32")
            term = self._scaled(fma(bits_as("float32", term), scale, scale * -_BIAS), others)
        elif self._starts_centred:
            term = self._scaled(term, grouped)
        elif op.group:
            term = self._scaled(self._centred(term, t.ko.var * t.g.extent + t.g.var), grouped)
        if self._start is not None:  # A tensorized stage cannot say that its start reads this.
            term = tirx.Let(variable("start", "int32"), self._start, term)
        if self._starts_centred and min(t.ko.extent, t.g.extent) > 1:
            block = self._block = op.loops.reduction("block", sums.held, [t.g], term)
            total = op.loops.reduction("total", block.held, [t.ko], block())
        elif t.ko.extent * t.g.extent > 1:
            total = op.loops.reduction("total", sums.held, [t.ko, t.g], term)
        elif self.spilled and not op.group:
            total = self.spilled
        else:
            total = op.loops.stage("total", sums.held, term)
        value: Expr = total({t.ko: index(0), t.g: index(0)} | (moved if total is sums else {}))
        if not op.group:
            value = self._centred(value, index(0))
        return total, self._scaled(value, [s for s in scales if op.k.index not in variables(s)])

    def _scaled(self, value: Expr, scales: list[Expr]) -> Expr:
        if not scales:
            return value
        type = type_of(self.op.pattern.total)
        return cast(value, type) * self._per_lane(reduce(tirx.Mul, scales), type)

    def _per_lane(self, value: Expr, type: str) -> Expr:
        value = self.b.packed.groups.read(value) if self.b.packed else value
        return guarded(self.tile.lane.inside(), cast(value, type))

    def _centred(self, value: Expr, group: Expr) -> Expr:
        of_a, of_b = (
            None if zero is None else self._per_lane(zero, type_of(value))
            for zero in (self.op.a.zero, self.op.b.zero)
        )
        if of_b is not None:
            value -= of_b * self._row_sum(group)
        if of_a is not None and self.b.packed:
            value -= of_a * self.b.packed.centred_sum(group, of_b)
        return value

    def _row_sum(self, group: Expr, times: int = 1, first: Expr | None = None) -> Expr:
        op, t = self.op, self.tile
        length = op.group or op.k.bound
        count = round_up(op.k.bound, t.ko.unit) // length if op.group else 1
        groups = Axis("gg", op.k, None, length, count)
        run, term = op.a.given_sums(length) or (1, value_of(op.a.type, op.a.value()))
        over = [*op.taps, groups.within("gk", run)]
        rows = [*(axis for axis in t.strip if axis is not t.ko), t.mi, *t.row]
        exists = all_of([op.b.inside, op.is_output])
        term = guarded(exists, cast(term, element_type(op.mma.accumulator)))
        term, axes = term if times == 1 else term * times, [*rows, groups, *over]
        self._row_sums = op.loops.reduction("row_sums", axes, over, term, first=first)
        return self._row_sums({groups: group})
