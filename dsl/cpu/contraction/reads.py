"""How A and B reach the instruction: from where they lie, from a copy, or from packed panels."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from tvm import tirx

from tilewright.dsl.cpu.contraction.iteration import IterationSpace, Tile
from tilewright.dsl.cpu.contraction.packing import PackedB, TransposedB, gathered
from tilewright.dsl.cpu.dims import Axis
from tilewright.dsl.cpu.intrinsics.words import word_at, word_of
from tilewright.dsl.cpu.memory import LINE
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stage
from tilewright.dsl.cpu.transpose import Transpose
from tilewright.dsl.expr import Expr, guarded, substitute
from tilewright.problems.errors import UnsupportedError


class Read(ABC):
    """One operand's way to the instruction. Derive from it to give `accumulate` another way."""

    overlap: Expr | None = None
    """Not public. How many of a tile's first rows repeat the last ones of the tile before."""

    @abstractmethod
    def load(self, t: Tile) -> Expr:
        """Make any stages, and give the packed K group at the current position."""

    @abstractmethod
    def place(self, p: Plan, t: Tile, acc: Stage) -> None:
        """Put those stages into the loops of the accumulator."""


@dataclass(eq=False)
class ReadA(Read):
    """A in place or, with `at`, from a copy of the rows that one step of that loop reads."""

    op: IterationSpace
    at: Axis | None = None
    registers: Stage | None = None
    _copy: Stage | None = None
    _transpose: Transpose | None = None

    def load(self, t: Tile) -> Expr:
        op, a, k_pack = self.op, self.op.a, self.op.mma.k_pack
        if self.at is None and op.a_needs_copy:
            raise UnsupportedError(f"{op.mma.name} loads whole tiles of A: use cache_read(op.a)")
        if self.at is None and t.row:
            return self._tiles_in_place(t)
        fields = [guarded(t.ki.inside(d), op.further(a.value(), d)) for d in range(k_pack)]
        if self.at is None:
            if not (a.is_stored and a.lies_along(op.k) and not op.k.remainders(k_pack)):
                return self.in_register(t, word_of(fields, a.type.bits))
            element = a.load()
            return self.in_register(t, word_at(element.source, element.indices, k_pack))
        if op.mma.in_vectors and not a.lies_along(op.m):
            return self._interleaved(t)
        if not self._is_read_along_m(t):
            return self._copied_along_k(t)
        if t.row:
            return self._transposed(t)
        axes = [*t.strip, *t.steps, t.mi]
        self._copy = op.loops.stage("a_copy", axes, word_of(fields, a.type.bits))
        return self.in_register(t, self._copy())

    def in_register(self, t: Tile, k_group: Expr) -> Expr:
        """Load a row's packed K group once for all the vectors of that row."""
        self.registers = self.op.loops.stage("a", [*t.strip, *t.steps, t.mi], k_group)
        return self.registers()

    def place(self, p: Plan, t: Tile, acc: Stage) -> None:
        mma, copy = self.op.mma, self._copy
        if self.registers:
            p.compute_at(self.registers, acc, t.mi)
            p.keep_in_registers(self.registers)
        if copy is None or self.at is None:
            return
        p.compute_at(copy, acc, at := t.level(self.at))
        if self._transpose:
            self._transpose.place(p, copy, t.kt)
            p.vectorize(copy, copy.axes[-1], mma.n)
        elif mma.in_vectors:
            p.unroll(copy, t.mi, *t.row)
            p.vectorize(copy, copy.axes[-1], mma.k)
        elif copy.axes[-1] is t.mi:  # A lies along M, and is read that way.
            if t.order.index(at) < t.order.index(t.mt):
                p.reorder(copy, *t.steps, t.mt)
            p.vectorize(copy, t.mi, mma.n)
        else:
            p.storage_align(copy, (t.row or [t.mi])[0], LINE * 8 // mma.a.bits)
            p.vectorize(copy, copy.axes[-1], mma.n * mma.k_pack)

    def _is_read_along_m(self, t: Tile) -> bool:
        """Where K would be gathered, it is enough that the rows of each tile lie side by side."""
        op, a = self.op, self.op.a
        if a.lies_along(op.m):
            return True
        return not (t.row or a.stride(op.k)) and a.lies_in_runs(op.m, t.mt.unit)

    def _tiles_in_place(self, t: Tile) -> Expr:
        """The last tile is moved up, so that it ends with the last row and reads nothing beyond."""
        op, mma = self.op, self.op.mma
        row: Expr = op.m.index
        if op.m.remainders(mma.m):
            self.overlap = tirx.max(t.mi.start + mma.m - op.m.rest, 0)
            row -= self.overlap
        first = op.a.as_matrix(op.m, row)
        return word_of([op.further(first, d) for d in range(mma.k_pack)], mma.a.bits)

    def _copied_along_k(self, t: Tile) -> Expr:
        """Rows that are padded with zeros to a whole instruction's K."""
        op, mma = self.op, self.op.mma
        k = t.g.within("k", grain=mma.k)
        inside = op.k.index < op.k.size if op.k.remainders(mma.k) else None
        axes = [*t.strip, t.mi, t.g, *op.taps, *t.row, k]
        copy = self._copy = op.loops.stage("a_copy", axes, guarded(inside, op.a.value()))
        first = op.k.position([t.kt, t.ki, *t.k_group])
        if t.row:  # The instruction loads its own tiles.
            return word_of([copy({k: first + d}) for d in range(mma.k_pack)], mma.a.bits)
        return self.in_register(t, word_at(copy.buffer, copy({k: first}).indices, mma.k_pack))

    def _interleaved(self, t: Tile) -> Expr:
        """The rows of each step side by side, so that the inner loop reads one stream."""
        op, mma, k = self.op, self.op.mma, t.ki.lanes("k")
        axes = [*t.strip, *t.steps, t.mi, *t.row, k]
        copy = self._copy = op.loops.stage("a_copy", axes, guarded(k.inside(), op.a.value()))
        first = op.k.position(t.k_group)
        return word_of([copy({k: first + d}) for d in range(mma.k_pack)], mma.a.bits)

    def _transposed(self, t: Tile) -> Expr:
        """Tiles from an A that lies along M, transposed a step at a time."""
        op, mma, (row,) = self.op, self.op.mma, t.row
        m, k, outer = op.m.index, op.k.index, [*t.strip, t.mi, *t.steps[:-1]]

        def value(along: Expr, down: Expr) -> Expr:
            exists = tirx.all(m + down < op.m.size, k + along < op.k.size)
            return guarded(exists, substitute(op.a.value(), {m: m + down, k: k + along}))

        step = t.kt.within("k", grain=mma.k)
        self._transpose = Transpose(op.loops, "a", outer, (t.kt.unit, mma.m), value, mma.n)
        transposed = self._transpose(step.var, row.var)
        copy = self._copy = op.loops.stage("a_copy", [*outer, row, step], transposed)
        first = op.k.position([t.ki, *t.k_group])
        return word_of([copy({step: first + d}) for d in range(mma.k_pack)], mma.a.bits)


@dataclass(eq=False)
class ReadB(Read):
    """B gathered in place, `transposed` in registers, or `packed`. With `at`, the `panel` that one
    step of that loop reads is first made in the cache."""

    op: IterationSpace
    packed: PackedB | None = None
    transposed: bool = False
    at: Axis | None = None
    panel: Stage | None = None
    _registers: Stage | None = None
    _squares: TransposedB | None = None

    def load(self, t: Tile) -> Expr:
        op, loops = self.op, self.op.loops
        self._require_fit(t)
        outer = [op.batch, t.no, t.ko, t.nt]
        axes, innermost = [*outer, *t.steps, t.ni, *t.k_group, t.lane], (t.k_group or [t.ki])[0]
        if self.packed:
            value = self.packed.k_group(op.weight_set())
        elif self.transposed and op.mma.in_vectors:  # A square serves several instructions.
            word = t.kt.within("word", op.mma.k_pack, op.mma.n)
            square = [*outer, *t.steps[:-1], t.ni]
            self._squares = TransposedB(loops, op, op.b, square, word, t.lane)
            value = self._squares.k_groups({word: t.ki.var * op.mma.k_groups + innermost.var})
        elif self.transposed:
            square = [*outer, *t.steps[: None if t.k_group else -1], t.ni]
            self._squares = TransposedB(loops, op, op.b, square, innermost, t.lane)
            value = self._squares.k_groups()
        else:
            value = gathered(op, op.b, innermost, t.lane)
        if self.at:
            held = [*axes[:-2], t.lane, *t.k_group] if op.mma.in_vectors else axes
            self.panel = loops.stage("b_panel", held, value)
            value = self.panel()
        if t.row:
            return value
        self._registers = loops.stage("b", axes, value)
        return self._registers()

    def place(self, p: Plan, t: Tile, acc: Stage) -> None:
        """A step's vectors are loaded once for all the rows of the tile."""
        if self._registers:
            p.compute_at(self._registers, acc, t.order[t.order.index(t.mi) - 1])
            p.keep_in_registers(self._registers)
        if self.panel and self.at:
            p.compute_at(self.panel, acc, t.level(self.at))
            if self.op.mma.in_vectors:
                p.reorder(self.panel, *t.k_group, t.lane)
            p.unroll(self.panel, t.ki, *t.k_group)
        for stage in filter(None, (self._registers, self.panel)):
            p.unroll(stage, t.ni)
            p.vectorize(stage, t.lane, self.op.mma.n)
        if self._squares:
            self._squares.place(p, self.panel or acc, t.kt)

    def _require_fit(self, t: Tile) -> None:
        op, mma, packed, reason = self.op, self.op.mma, self.packed, None
        if packed and packed.width != t.nt.unit:
            reason = f"B is packed {packed.width} wide, but {t.nt.name} is {t.nt.unit}"
        elif packed and t.kt.unit % (step := packed.ratio * mma.k_pack):
            reason = f"B is packed in runs of {step} along K, which must divide {t.kt.name}"
        elif not packed and op.a.zero is not None:
            reason = f"under {mma.name}, A has a zero point, which needs the sums of pack(op.b)"
        elif t.row and not (self.at or (packed and packed.ratio == 1)):
            reason = f"{mma.name} loads whole tiles of B: use pack(op.b) or cache_read"
        elif self.transposed and not mma.has_tile_registers and t.kt.unit != mma.n * mma.k_pack:
            reason = f"B is transposed in squares, so {t.kt.name} must be {mma.n * mma.k_pack}"
        if reason:
            raise UnsupportedError(reason)
