"""A contraction as stages over blocks and register tiles.

    src_copy    a block of rows, as codes                          (optional)
    wei_panel   a panel of weights, as words                       (optional)
    src, wei    the words of one step, in registers
    part        the dot products over one group of the depth       the inner loop
    total       the parts, with their zero points and scales
    result      the declaration's epilogue, rounded and stored

Zero points leave the inner loop by sum((a - za)(w - zw)) = sum(aw) - zw sum(a) - za sum(w - zw).
"""

from dataclasses import dataclass
from functools import reduce

from tvm import tirx

from tilewright.dsl.cpu.dims import Axis
from tilewright.dsl.cpu.gemm.frame import IterationSpace
from tilewright.dsl.cpu.gemm.weights import PackedWeights, Transposed, gathered_word, lies_along
from tilewright.dsl.cpu.intrinsics.words import code_type, product, value_of, word_at, word_of
from tilewright.dsl.cpu.stages import Stage, Stages
from tilewright.dsl.cpu.transpose import Transpose
from tilewright.dsl.expr import Expr, all_of, cast, guarded, index, substitute, type_of, variables
from tilewright.targets.sizes import round_up


@dataclass(frozen=True)
class Blocking:
    """Sizes in elements, but for `unroll`, which counts words."""

    rows: int
    columns: int
    unroll: int
    m_block: int
    n_block: int
    k_block: int


class Tiles:
    """The stages, and their axes: blocks mo, no, ko; tiles mt, nt; groups g; steps s of words u;
    a tile's rows r, and its vectors v of `lane`s. With a matrix instruction, r and u count its
    operand tiles, and `row` and `word` run within one. An image has its rows in `lines`: blocks lo,
    and each `line` of one.
    """

    def __init__(
        self,
        frame: IterationSpace,
        sizes: Blocking,
        packed: PackedWeights | None,
        copy_src: bool,
        keep_panel: bool,
        transpose: bool,
        lines: tuple[Axis, ...] = (),
    ) -> None:
        self.frame, self.nest, self.packed = frame, Stages(frame.memory), packed
        dot, step = frame.mma, sizes.unroll * frame.mma.k_pack
        self.b, self.taps = frame.batch, frame.taps
        self.lo, self.line = lines[:1], lines[1:]
        self.mo, self.mt, self.r = frame.m.split("mt", mo=sizes.m_block, mt=sizes.rows, r=dot.m)
        self.no, self.nt, self.v = frame.n.split(
            "nt", no=sizes.n_block, nt=sizes.columns, v=frame.lanes
        )
        self.ko, self.g, self.s, self.u = frame.k.split(
            "s",
            ko=sizes.k_block,
            g=frame.group or sizes.k_block,
            s=step,
            u=dot.k_pack * dot.k_groups,
        )
        self.lane = self.v.lanes()
        self.row = [self.r.within("row")] if dot.uses_tiles else []
        self.word = (
            [self.u.within("word", dot.k_pack, grain=dot.k_groups)] if dot.uses_tiles else []
        )
        self.steps = [self.g, *self.taps, self.s, self.u]

        self.src_copy: Stage | None = None
        self.wei_panel: Stage | None = None
        self.row_sums: Stage | None = None
        self.turned: Transposed | None = None
        self.src_turned: Transpose | None = None
        self.src: Stage | None = None
        self.wei: Stage | None = None
        left, right = self._src(copy_src), self._wei(keep_panel, transpose)
        tile = [self.b, *self.lo, self.mo, self.no, self.ko, *self.line, self.mt, self.nt]
        registers = [self.r, self.v, *self.row, *self.word, self.lane]
        self.part = self.nest.reduction(
            "part",
            [*tile, *self.steps, *registers],
            [*self.steps[1:], *self.word],
            product(dot, left, right),
        )
        self.spilled = self.nest.stage("spilled", self.part.held, self.part()) if self.row else None
        self.total, self.result = self._finish(self.spilled or self.part)

    @property
    def _strip(self) -> list[Axis]:
        """The axes that pick a tile's rows."""
        return [self.b, *self.lo, self.mo, self.ko, *self.line, self.mt]

    def _src(self, copy: bool) -> Expr:
        frame, left, depth = self.frame, self.frame.a, self.frame.mma.k_pack
        codes = [guarded(self.u.inside(d), frame.further(left.codes(), d)) for d in range(depth)]
        axes = [*self._strip, *self.steps, self.r]
        if copy and not self.row and lies_along(left, frame.m):
            self.src_copy = self.nest.stage("src_copy", axes, word_of(codes, left.code.bits))
            word = self.src_copy()
        elif copy and lies_along(left, frame.m):
            return self._turned_src([*self._strip, self.r, *self.steps[:-1]])
        elif copy:
            return self._copied_src(left.codes())
        elif left.is_stored and lies_along(left, frame.k) and frame.k.bound % depth == 0:
            element = left.element()
            word = word_at(element.source, element.indices, depth)
        else:
            word = word_of(codes, left.code.bits)
        self.src = self.nest.stage("src", axes, word)
        return self.src()

    def _copied_src(self, code: Expr) -> Expr:
        """Rows copied along the depth, and padded with zeros to a whole instruction's."""
        frame, dot = self.frame, self.frame.mma
        padded = dot.k_pack * dot.k_groups
        self.k = self.g.within("k", grain=padded)
        inside = frame.k.index < frame.k.size if frame.k.bound % padded else None
        axes = [*self._strip, self.r, self.g, *self.taps, *self.row, self.k]
        copy = self.src_copy = self.nest.stage("src_copy", axes, guarded(inside, code))
        k = frame.k.position([self.s, self.u, *self.word])
        if self.row:  # a matrix instruction loads its own operands
            return word_of([copy({self.k: k + d}) for d in range(dot.k_pack)], dot.a.bits)
        word = word_at(copy.buffer, copy({self.k: k}).indices, dot.k_pack)
        self.src = self.nest.stage("src", [*self._strip, *self.steps, self.r], word)
        return self.src()

    def _turned_src(self, outer: list[Axis]) -> Expr:
        """Matrix operands from a src that lies along its rows, transposed a step at a time."""
        frame, dot, (row,) = self.frame, self.frame.mma, self.row
        m, k = frame.m.index, frame.k.index

        def code(along: Expr, down: Expr) -> Expr:
            exists = tirx.all(m + down < frame.m.size, k + along < frame.k.size)
            return guarded(exists, substitute(frame.a.codes(), {m: m + down, k: k + along}))

        self.k = self.s.within("k", grain=dot.k_pack * dot.k_groups)
        self.src_turned = Transpose(
            self.nest, "src", outer, (self.s.unit, dot.m), code, frame.lanes
        )
        turned = self.src_turned(self.k.var, row.var)
        self.src_copy = self.nest.stage("src_copy", [*outer, row, self.k], turned)
        first = frame.k.position([self.u, *self.word])
        return word_of([self.src_copy({self.k: first + d}) for d in range(dot.k_pack)], dot.a.bits)

    def _wei(self, keep_panel: bool, transpose: bool) -> Expr:
        frame = self.frame
        outer = [self.b, self.no, self.ko, self.nt]
        axes = [*outer, *self.steps, self.v, *self.word, self.lane]
        innermost = (self.word or [self.u])[0]
        if self.packed:
            word = self.packed.word(frame.weight_set())
        elif transpose:
            square = [*outer, *self.steps[: None if self.word else -1], self.v]
            self.turned = Transposed(self.nest, frame, frame.b, square, innermost, self.lane)
            word = self.turned.words()
        else:
            word = gathered_word(frame, frame.b, innermost, self.lane)
        if keep_panel:
            self.wei_panel = self.nest.stage("wei_panel", axes, word)
            word = self.wei_panel()
        if self.row:
            return word
        self.wei = self.nest.stage("wei", axes, word)
        return self.wei()

    def _finish(self, part: Stage) -> tuple[Stage, Stage]:
        """Zero points and scales that change along the depth go with each part, others last."""
        frame = self.frame
        scales = [s for s in (frame.a.scale, frame.b.scale) if s is not None]
        grouped = [s for s in scales if frame.k.index in variables(s)]
        term = part()
        if frame.group:
            term = self._scaled(
                self._centred(term, self.ko.var * self.g.extent + self.g.var), grouped
            )
        blocks = [self.ko, self.g]
        if self.ko.extent * self.g.extent > 1:
            total = self.nest.reduction("total", part.held, blocks, term)
        elif self.spilled and not frame.group:
            total = self.spilled
        else:
            total = self.nest.stage("total", part.held, term)
        value = total(dict.fromkeys(blocks, index(0)))
        if not frame.group:
            value = self._centred(value, index(0))
        value = self._scaled(value, [s for s in scales if frame.k.index not in variables(s)])
        return total, self._result([axis for axis in part.held if axis not in blocks], value)

    def _result(self, axes: list[Axis], total: Expr) -> Stage:
        frame, op = self.frame, self.frame.pattern
        at = [substitute(i, frame.at) for i in op.at]
        store = frame.memory.store(op.output, at, substitute(op.finish(total), frame.at))
        self.destination = tirx.BufferLoad(store.buffer, store.indices)
        exists = None if op.where is None else substitute(op.where, frame.at)
        return self.nest.output("result", axes, store, all_of([self.lane.inside(), exists]))

    def _scaled(self, value: Expr, scales: list[Expr]) -> Expr:
        if not scales:
            return value
        type = type_of(self.frame.pattern.total)
        return cast(value, type) * self._per_lane(reduce(tirx.Mul, scales), type)

    def _per_lane(self, value: Expr, type: str) -> Expr:
        value = self.packed.groups.read(value) if self.packed else value
        return guarded(self.lane.inside(), cast(value, type))

    def _centred(self, value: Expr, group: Expr) -> Expr:
        frame, type = self.frame, type_of(value)
        left, right = (
            None if zero is None else self._per_lane(zero, type)
            for zero in (frame.a.zero, frame.b.zero)
        )
        if right is not None:
            value -= right * self._row_sum(group)
        if left is not None:
            assert self.packed is not None, "only packing adds up the columns"
            value -= left * self.packed.centred_sum(group, right)
        return value

    def _row_sum(self, group: Expr) -> Expr:
        frame, left = self.frame, self.frame.a
        length = frame.group or frame.k.bound
        count = round_up(frame.k.bound, self.ko.unit) // length if frame.group else 1
        groups = Axis("gg", frame.k, None, length, count)
        run, term = left.given_sums(length) or (1, value_of(left.code, left.codes()))
        self.summed = groups.within("gk", run)
        rows = [self.b, *self.lo, self.mo, *self.line, self.mt, self.r, *self.row]
        axes = [*rows, groups, *self.taps, self.summed]
        term = guarded(frame.b.inside, cast(term, code_type(frame.mma.accumulator)))
        self.row_sums = self.nest.reduction("row_sums", axes, [*self.taps, self.summed], term)
        return self.row_sums({groups: group})
