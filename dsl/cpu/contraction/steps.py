"""The steps that take a contraction from its operands to its output."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import TypeAlias

from tvm import tirx

from tilewright.dsl.cpu.contraction.accumulator import Accumulator
from tilewright.dsl.cpu.contraction.decoding import CodedB
from tilewright.dsl.cpu.contraction.iteration import IterationSpace, Tile
from tilewright.dsl.cpu.contraction.operand import Operand
from tilewright.dsl.cpu.contraction.packing import PackedB
from tilewright.dsl.cpu.contraction.reads import Read, ReadA, ReadB
from tilewright.dsl.cpu.dims import Axis, check
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stage
from tilewright.dsl.expr import Expr, all_of, operations_in, reads_in, substitute
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.places import PACKED, PER_THREAD, SHARED

LIGHT_EPILOGUE = 12
"""The most operations that are worth repeating for every register of a tile."""

Source: TypeAlias = Operand | Read
"""An operand where it lies, or what a step has made of it."""


class TiledContraction(IterationSpace):
    """`batch` products of `a` (`m` x `k`) by `b` (`k` x `n`), summed over any `taps` too, on the
    instruction `mma`. Split the three dimensions, and take these steps in turn.

    Decoding, zero points and scales belong to the steps, so a schedule never sees them.
    """

    _panels: type[PackedB] = PackedB

    @property
    def b_is_constant(self) -> bool:
        """Whether B can be packed once, when it is bound."""
        read = {tensor.name for tensor, _ in reads_in(self.pattern.b.quantized)}
        return read <= set(self.pattern.problem.constants)

    def pack(
        self, b: Operand, width: int, compress: bool = False, threads: int | None = None
    ) -> ReadB:
        """Lay out all of B as panels `width` wide, which the inner loop reads in one stream.

        A constant is packed when it is bound, and anything else by a region of each call. With
        `compress`, values narrower than the instruction's stay so, and are decoded in registers.
        So do the codes of a constant that is computed from those.
        """
        check(b is self.b, "pack takes op.b; for op.a there is cache_read")
        check(
            isinstance(width, Integral) and width > 0 and width % self.mma.n == 0,
            f"pack takes the columns of a register tile, a multiple of mma.n={self.mma.n}",
        )
        loops, stored, constant = self.loops, self.b.factor.type, self.b_is_constant
        ratio = self.mma.compression(stored, self.group) if compress and stored else 1
        scope = PACKED if constant else PER_THREAD if loops.in_task else SHARED
        format = self.pattern.format if compress and not stored else None
        if format and self.sum_type == "float32" and not self.taps and self._panels is PackedB:
            packed: PackedB = CodedB(self, width, format)
        else:
            packed = self._panels(self, width, ratio, scope)
        usual = 1 if loops.in_task else loops.threads
        loops.add(*packed.regions(threads or usual), packing=constant)
        return ReadB(self, packed)

    def transpose(self, b: Operand) -> ReadB:
        """Read a B that lies along K a square at a time, and transpose that in registers."""
        check(b is self.b, "transpose takes op.b")
        return ReadB(self, transposed=True)

    def cache_read(self, operand: Source, at: Axis) -> Read:
        """Copy what one step of the loop `at` reads of an operand, in the instruction's form."""
        copied = isinstance(operand, ReadA | ReadB) and operand.at
        check(not copied, "cache_read takes an operand that it has not copied already")
        return ReadA(self, at) if operand is self.a else replace(self._read_b(operand), at=at)

    def accumulate(self, a: Source, b: Source, order: Sequence[Axis]) -> Accumulator:
        """The stage that adds up the products, in loops that nest in this `order`.

        for batch, mo, no, ko, nt, mt:        # in any order that keeps each split's own
            for kt, ki, mi, ni:
                acc[mi, ni] += a[mi, ki] . b[ki, ni]
        """
        if a is not self.a and (not isinstance(a, Read) or isinstance(a, ReadB)):
            raise UnsupportedError("accumulate takes op.a first, or what a step made of it")
        taken = any(stage.name == "acc" for stage in self.loops.in_order)
        check(not taken, "a parallel region has one accumulate; call plan() before another")
        read = a if isinstance(a, Read) else ReadA(self)
        return Accumulator(self, Tile(self, order), read, self._read_b(b))

    def epilogue(self, acc: Accumulator, at: Axis) -> Stage:
        """The stage that finishes and stores the sums of each step of the loop `at`.

        for nt, mt:                       for no:                      # if K has several blocks
            acc = ...                         for ko, nt, mt: total += acc
            result = f(acc)                   for mt, nt: result = f(total)
        """
        narrows = self.memory.specs[self.pattern.output].type.bits in (8, 16)
        if narrows and self.mma.has_tile_registers and acc.tile.ni.extent > 1 and not self.n.varies:
            return self._in_pairs(acc, at)
        return self._reading(acc, self.store(acc, acc.kept, acc.value), at)

    def sums(self, acc: Accumulator, at: Axis) -> Stage:
        """As `epilogue`, but the stage holds the finished sums, for a later one to `store`."""
        return self._reading(acc, self.loops.stage("sums", acc.kept, acc.value), at)

    def store(self, acc: Accumulator, axes: Sequence[Axis], total: Expr) -> Stage:
        """A stage over any axes that applies the declared epilogue to a sum, and stores it."""
        check(acc.destination is None, "these sums are stored already; they have one epilogue")
        pattern = self.pattern
        at = [substitute(i, self.at) for i in pattern.at]
        store = self.memory.store(pattern.output, at, substitute(pattern.finish(total), self.at))
        acc.destination = tirx.BufferLoad(store.buffer, store.indices)
        exists = None if pattern.where is None else substitute(pattern.where, self.at)
        inside = acc.tile.lane.inside() if acc.tile.lane in axes else None
        return self.loops.output("result", axes, store, all_of([inside, exists]))

    def _read_b(self, b: Source) -> ReadB:
        if b is not self.b and not isinstance(b, ReadB):
            raise UnsupportedError("B must be op.b, or what a step made of it")
        return b if isinstance(b, ReadB) else ReadB(self)

    def _reading(self, acc: Accumulator, result: Stage, at: Axis) -> Stage:
        """A light epilogue on a single tile works straight from the registers. A heavy one would
        need them for itself, so it loops over rows that wait in L1."""
        t, light = acc.tile, operations_in(self.pattern.epilogue) <= LIGHT_EPILOGUE
        t.level(at)  # A refusal then names this step's line.

        def place(p: Plan) -> None:
            acc.compute_at(p, result, at)
            p.reorder(result, *t.row, t.ni)  # Stores to one line then follow each other.
            p.unroll(result, t.ni)
            p.vectorize(result, t.lane, self.mma.n)
            if light and at is t.order[len(t.outer) - 1] and not acc.spilled:
                p.unroll(result, t.mi)
                p.keep_in_registers(acc.total)

        self.loops.place(place)
        return result

    def _in_pairs(self, acc: Accumulator, at: Axis) -> Stage:
        """An epilogue that rounds two vectors of sums at once, and so makes half the stores."""
        t, lanes = acc.tile, self.mma.n
        t.level(at)
        column = t.nt.within("column")
        moved = {t.ni.var: column.var // lanes, t.lane.var: column.var % lanes}
        axes = [axis for axis in acc.kept if axis.var not in moved]
        result = self.store(acc, [*axes, column], substitute(acc.value, moved))

        def place(p: Plan) -> None:
            acc.compute_at(p, result, at)
            p.vectorize(result, column, 2 * lanes)

        self.loops.place(place)
        return result
