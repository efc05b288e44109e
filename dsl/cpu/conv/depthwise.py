"""Depthwise convolution, and small groups: a vector's lanes lie in several groups.

Each lane then has a src word of its own, where a dense tile broadcasts one. They are read in
place, and the neighbouring taps of a tile's rows share their loads.
"""

from dataclasses import replace
from functools import cache

from tvm import tirx

from tilewright.dsl.cpu.conv.frame import ImageSpace
from tilewright.dsl.cpu.dims import UNBOUNDED
from tilewright.dsl.cpu.gemm.operand import Operand
from tilewright.dsl.cpu.gemm.tiles import Tiles
from tilewright.dsl.cpu.intrinsics import tensor
from tilewright.dsl.cpu.intrinsics.vector import _INSTRUCTIONS
from tilewright.dsl.cpu.intrinsics.words import code_type, product, word_of, word_type
from tilewright.dsl.cpu.memory import Buffer, buffer
from tilewright.dsl.cpu.stages import Stage
from tilewright.dsl.expr import Expr, Stmt, guarded, index, substitute, variables
from tilewright.dsl.patterns.contraction import Axes, Contraction, Factor
from tilewright.targets.instructions import Mma


def across_groups(op: Contraction, dot: Mma) -> Contraction:
    """The same sum with every channel of dst as a column. Wide codes take in their zero points."""

    def centred(factor: Factor) -> Factor:
        if factor.zero is None or dot.k_pack > 1:
            return factor
        return replace(factor, quantized=factor.quantized - factor.zero, zero=None, type=None)

    extents = {**op.batch.extents, **op.n.extents}
    columns = Axes({var: n for var, n in extents.items() if var in variables(op.at[1])})
    batch = Axes({var: n for var, n in extents.items() if var not in columns.extents})
    return replace(op, batch=batch, n=columns, a=centred(op.a), b=centred(op.b))


class DepthwiseTiles(Tiles):
    """Its loads are not guarded: the schedule must skip every tap that is padding.

    If a group has several channels, `words` are those of a vector's groups as they lie in memory,
    and `src` spreads each over the lanes of its group.
    """

    frame: ImageSpace
    words: Stage | None = None

    def _src(self, copy: bool) -> Expr:
        frame, lane, depth = self.frame, self.lane, self.frame.mma.k_pack
        left = replace(frame.a, factor=replace(frame.a.factor, inside=None))
        tile = [self.b, *self.lo, self.mo, self.no, self.ko, *self.line, self.mt, self.nt]
        axes = [*tile, *self.steps, self.r, self.v, lane]
        if frame.channels == 1:
            word = word_of([left.codes(), *[tirx.const(0, "int32")] * (depth - 1)], left.code.bits)
            word = guarded(lane.inside(), word)
        else:
            outputs, apart = list(frame.pattern.n.extents.values())[-1], frame.channels // depth
            first = {frame.n.index: frame.n.position([self.no, self.nt, self.v])}
            word = substitute(self._word(left, lane.var), first)
            if (inside := lane.inside()) is not None:
                reader = (lane.var + apart - 1) // apart * outputs
                word = guarded(substitute(inside, {lane.var: reader}), word)
            self.words = self.nest.stage("words", axes, word)
            word = self.words({lane: lane.var // outputs * apart})
        self.src = self.nest.stage("src", axes, word)
        return self.src()

    def _word(self, left: Operand, further: Expr) -> Expr:
        """The operand word so many words along the channels, into the groups that follow."""
        frame, depth = self.frame, self.frame.mma.k_pack
        if depth == 1:
            return frame.further(left.codes(), further)
        element = left.element()
        words = buffer([UNBOUNDED], "int32", "src_words")
        frame.memory.places[words] = frame.memory.places[element.source]
        word = words[element.indices[0] // depth + further]
        shifts = int.from_bytes(bytes([left.shift % 256]) * depth, signed=True)
        return word ^ tirx.const(shifts, "int32") if shifts else word


@cache
def lanewise_dot(dot: Mma, lanes: int) -> tensor.TensorIntrinsic:
    """totals[lane] += left[lane] . right[lane]."""

    def meaning(totals: Buffer, left: Buffer, right: Buffer, lane: Expr) -> Stmt:
        term = product(dot, left[lane], right[lane])
        return tirx.BufferStore(totals, totals[lane] + term, [lane])

    def lowering(*registers: Buffer) -> Stmt:
        every = [tirx.Ramp(index(0), index(1), lanes)]
        added = _INSTRUCTIONS[dot](*(tirx.BufferLoad(held, every) for held in registers))
        return tirx.BufferStore(registers[0], added, every)

    types = code_type(dot.accumulator), word_type(dot), word_type(dot)
    operands = [tensor.BufferSpec((lanes,), type) for type in types]
    name = f"lanewise_{dot.name}_x{lanes}"
    return tensor.TensorIntrinsic(name, operands, {"lane": lanes}, meaning, lowering)
