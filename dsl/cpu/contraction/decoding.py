"""B in a format of its author's: panels of its codes, which the inner loop decodes in registers.

Whatever depends on a code of up to 4 bits alone is tabulated when B is packed, so decoding it is a
shift and a permutation. The values of groups are packed beside the codes, at their own width.
"""

import operator
from functools import reduce

import tvm_ffi
from tvm import ir, te, tirx

from tilewright.dsl.cpu.codecs import decode
from tilewright.dsl.cpu.contraction.iteration import IterationSpace
from tilewright.dsl.cpu.contraction.operand import Operand
from tilewright.dsl.cpu.contraction.packing import PackedB
from tilewright.dsl.cpu.dims import Axis, Dim
from tilewright.dsl.cpu.intrinsics.tables import ENTRIES, look_up, registers_for
from tilewright.dsl.cpu.intrinsics.words import field_of, word_of
from tilewright.dsl.cpu.memory import Buffer
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stages
from tilewright.dsl.expr import (
    Expr,
    Var,
    as_read,
    cast,
    guarded,
    index,
    operations_in,
    reads_in,
    substitute,
    type_of,
    variable,
    variables,
)
from tilewright.dsl.patterns.formats import Format
from tilewright.problems.places import PACKED

_WORD = 32


class CodedB(PackedB):
    def __init__(self, op: IterationSpace, width: int, format: Format) -> None:
        super().__init__(op, width, _WORD // format.bits, PACKED)
        self._format, self._code = format, variable("codes", "int32")
        self._registers = registers_for(format.bits, op.loops.target)
        self._tables: list[tuple[Buffer, Expr]] = []
        self.groups.add(format.value, avoiding=format.codes)
        self._value = self._tabulated(format.value) if 1 << format.bits <= ENTRIES else format.value

    def k_group(self, weight_set: Expr) -> Expr:
        op, shift = self.op, cast(self.op.k.index % self.ratio * self._format.bits, "int32")
        value = self.groups.read(substitute(self._value, op.b.at))
        bits = self.stored(weight_set) >> shift
        is_by_column = any(op.n.index in variables(at) for _, at in reads_in(value))
        value = substitute(value, {self._code: bits, **self._fields(bits)})
        return guarded(op.n.index < op.n.size if is_by_column else None, value)

    def regions(self, threads: int) -> list[Plan]:
        return [*super().regions(threads), *(self._fill(*table) for table in self._tables)]

    def word(self, b: Operand, k_group: Axis, lane: Axis) -> Expr:
        parts, start = [], 0
        for code in self._format.codes.values():
            value = substitute(code.value, b.at)
            if code.type and (found := as_read(value)):
                value = self.op.memory.bits(found[0].name, found[1])
            parts.append(cast(value - code.low if code.low else value, "int32") << start)
            start += code.bits
        codes = reduce(operator.or_, parts)
        steps = (guarded(k_group.inside(i), self.op.further(codes, i)) for i in range(self.ratio))
        return guarded(lane.inside(), word_of(list(steps), self._format.bits))

    def _fields(self, bits: Expr, any_bits: bool = False) -> dict[Var, Expr]:
        """The value of each code, from the last bits of a word, which need not be a weight's."""
        values, start = {}, 0
        for var, code in self._format.codes.items():
            field = field_of(bits, start, code.bits)
            field = tirx.Min(field, code.high - code.low) if any_bits else field
            values[var] = (
                decode(code.type, field)
                if code.type
                else cast(field, "int64" if type_of(var) == "int64" else "int32") + code.low
            )
            start += code.bits
        return values

    def _tabulated(self, value: Expr) -> Expr:
        """With a look-up in place of each largest part that is a function of the codes alone."""

        def visit(node: Expr, mutator: tvm_ffi.StructuralMutator) -> Expr:
            own = variables(node)
            if not (own and own <= self._format.codes.keys() and type_of(node) == "float32"):
                return mutator.default_mutate(node)
            if self._registers != 1 and not reads_in(node) and operations_in(node) <= 2:
                return node
            table = self.op.memory.reserve(
                f"table{len(self._tables)}", [ENTRIES], "float32", PACKED
            )
            self._tables.append((table, node))
            if self._registers is None:
                return table[index(self._code & ENTRIES - 1)]
            lanes = self.op.mma.n
            lane = self.op.n.index % lanes
            return look_up(self._code, *(table[lane + i * lanes] for i in range(self._registers)))

        rules = [(te.Tensor, lambda tensor, _: tensor), (ir.Expr, visit)]
        return tvm_ffi.structural_mutate(value, rules)

    def _fill(self, table: Buffer, value: Expr) -> Plan:
        """Entries repeat, so that the bits above a code need not be cleared."""
        stages, entry = Stages(self.op.memory), Dim("entry", ENTRIES).whole()
        value = substitute(value, self._fields(cast(entry.dim.index, "int32"), any_bits=True))
        stages.output("table", [entry], tirx.BufferStore(table, value, [entry.dim.index]))
        return Plan(stages)
