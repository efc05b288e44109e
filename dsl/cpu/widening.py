"""Lowering: the code of one lane, rewritten as vector code for all of them."""

from functools import reduce
from itertools import pairwise
from math import gcd

import tvm_ffi
from tvm import ir, sym, tirx

from tilewright.dsl.cpu.dims import UNBOUNDED
from tilewright.dsl.cpu.edges import NOTHING
from tilewright.dsl.cpu.intrinsics.operation import join, llvm, part
from tilewright.dsl.cpu.memory import Buffer
from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Load,
    Stmt,
    Store,
    Var,
    all_of,
    cast,
    clamp,
    constant_of,
    find,
    index,
    is_binary,
    is_call,
    lanes_of,
    let,
    sequence,
    stride_of,
    substitute,
    type_of,
    variables,
    vector_type,
)

_FULL_REGISTERS = (32, 16), (64, 8)
"""Lanes and bits of the narrow vectors whose masks would cost more than their loads."""
_LEAST_RUN = 16
"""Shorter runs of neighbouring elements are gathered."""


def ramp(base: Expr, stride: int, lanes: int) -> Expr:
    return base if lanes == 1 else tirx.Ramp(base, index(stride), lanes)


class Widener:
    """Rewrites code for one `lane` as code for all of them. A mask of None is all lanes."""

    def __init__(self, lane: Var, lanes: int, analyzer: sym.Analyzer) -> None:
        self.lane, self.lanes, self.analyzer = lane, lanes, analyzer
        self.names: dict[Var, Expr] = {lane: ramp(index(0), 1, lanes)}
        self.tail: Expr | None = None
        """The mask of the loop's last vector, which unlike any other has a lane that is on."""

    def wide(self, value: Expr) -> Expr:
        return tirx.Broadcast(value, self.lanes) if lanes_of(value) == 1 else value

    def alike(self, values: list[Expr]) -> list[Expr]:
        return [self.wide(v) for v in values] if any(lanes_of(v) > 1 for v in values) else values

    def out_of_divisions(self, node: Stmt) -> Stmt:
        """(x + lane) // d = x // d and (x + lane) % d = x % d + lane, if x and d are whole vectors.

        TVM misses this where divisions nest, and neighbouring elements would be loaded singly.
        """

        def divide(division: tirx.FloorDiv | tirx.FloorMod) -> Expr:
            divisor = constant_of(division.b)
            if not divisor or divisor % self.lanes or type_of(division) != INDEX:
                return division
            terms = sym.detect_linear_equation(division.a, [self.lane])
            if not len(terms) or constant_of(terms[0]) != 1:
                return division
            multiples = self.analyzer.modular_set(terms[1])
            if multiples.coeff % self.lanes or multiples.base % self.lanes:
                return division
            whole = type(division)(terms[1], division.b)
            return whole if isinstance(division, tirx.FloorDiv) else whole + self.lane

        return tvm_ffi.structural_map(node, ((tirx.FloorDiv, tirx.FloorMod), divide))

    def guard(
        self, condition: Expr, mask: Expr | None, bits: int = 32
    ) -> tuple[Expr | None, Expr | None]:
        """The parts of a condition that are the same in every lane, and those that are not.

        It chooses between elements of so many `bits`.
        """
        if isinstance(condition, tirx.And):
            a, b = self.guard(condition.a, mask, bits), self.guard(condition.b, mask, bits)
            return all_of((a[0], b[0])), all_of((a[1], b[1]))
        if not find(condition, ir.TensorLoad) and self.analyzer.can_prove(condition):
            return None, None
        if (self.lanes, bits) in _FULL_REGISTERS and (
            test := self.lane_test(condition)
        ) is not None:
            return None, test
        condition = self.visit(condition, mask)
        return (condition, None) if lanes_of(condition) == 1 else (None, condition)

    def statement(self, node: Stmt, mask: Expr | None) -> Stmt:
        if isinstance(node, tirx.IfThenElse):
            uniform, varying = self.guard(node.condition, mask)
            body = self.statement(node.then_case, all_of((mask, varying)))
            return body if uniform is None else tirx.IfThenElse(uniform, body, None)
        if isinstance(node, tirx.Evaluate):
            return NOTHING
        if isinstance(node, tirx.SeqStmt):
            return sequence(*(self.statement(each, mask) for each in node.seq))
        assert isinstance(node, Store)
        value, (at,) = self.wide(self.visit(node.value, mask)), node.indices
        base, offsets = self.pattern(at)
        if offsets != list(range(self.lanes)):
            return self.scatter(node, value, mask)
        at = ramp(self.start(base, mask), 1, self.lanes)
        if mask is not None and node.buffer.scope() == "local":  # a masked store is not a register
            value, mask = tirx.Select(mask, value, tirx.BufferLoad(node.buffer, [at])), None
        if mask is None:
            return tirx.BufferStore(node.buffer, value, [at])
        return tirx.Evaluate(tirx.op.masked_store(node.buffer, value, at, mask))

    def scatter(self, store: Store, value: Expr, mask: Expr | None) -> Stmt:
        name = tirx.Var("scattered", value.ty)
        pieces: list[Stmt] = [tirx.Bind(name, value)]
        for lane in range(self.lanes):
            at = substitute(store.indices[0], {self.lane: index(lane)})
            write = tirx.BufferStore(store.buffer, part(name, lane, 1), [at])
            pieces.append(
                write if mask is None else tirx.IfThenElse(part(mask, lane, 1), write, None)
            )
        return tirx.SeqStmt(pieces)

    def pattern(self, at: Expr) -> tuple[Expr, list[int] | None]:
        """An index in lane 0, and how far it lies from there in each lane, if that is constant."""
        looked_up = any(self.lane in variables(load) for load in find(at, ir.TensorLoad))
        if variables(at) & self.names.keys() - {self.lane} or looked_up:
            return at, None

        def in_lane(lane: int) -> Expr:
            return self.analyzer.simplify(substitute(at, {self.lane: index(lane)}))

        terms = sym.detect_linear_equation(at, [self.lane])
        if len(terms) and (stride := constant_of(self.analyzer.simplify(terms[0]))) is not None:
            return terms[1], [stride * lane for lane in range(self.lanes)]
        base, offsets = in_lane(0), []
        for lane in range(self.lanes):
            if (offset := constant_of(self.analyzer.simplify(in_lane(lane) - base))) is None:
                return at, None
            offsets.append(offset)
        return base, offsets

    def start(self, base: Expr, mask: Expr | None) -> Expr:
        """Lane 0's index, which may itself be looked up under the mask."""
        return self.visit(base, mask) if find(base, ir.TensorLoad) else base

    def uniform(self, source: Buffer, at: Expr, mask: Expr | None) -> Expr:
        """One element for all lanes. If no lane is on, it may not exist; element 0 always does."""
        if mask is not None and mask is not self.tail and source.scope() != "local":
            bound, size = self.analyzer.const_int_bound(at), constant_of(source.shape[0])
            if bound.min_value < 0 or bound.max_value >= (
                size if size and size != UNBOUNDED else 1
            ):
                at = tirx.Select(llvm("vector.reduce.or", "bool", mask), at, index(0))
        return tirx.BufferLoad(source, [at])

    def load(self, node: Load, mask: Expr | None) -> Expr:
        source, (at,) = node.source, node.indices
        if not variables(at) & self.names.keys():
            return self.uniform(source, self.visit(at, mask), mask)
        base, offsets = self.pattern(at)
        base = self.start(base, mask) if offsets else base
        repeats = offsets.count(0) if offsets else 0
        if repeats == self.lanes:
            return self.uniform(source, base, mask)
        if offsets and offsets == [lane // repeats for lane in range(self.lanes)]:
            return self.contiguous(node, base, offsets, mask)
        if offsets and source.scope() != "local":
            starts = [0, *(i for i, (a, b) in enumerate(pairwise(offsets), 1) if b != a + 1)]
            if (run := gcd(self.lanes, *starts)) >= _LEAST_RUN:
                return self.joined(node, base, offsets[::run], mask)
            if node.ty.dtype.bits < 32 <= self.lanes and 2 * len(starts) <= self.lanes:
                return self.blended(node, base, {i: offsets[i] for i in starts}, mask)
        stride = offsets[1] if offsets and source.scope() != "local" else 0
        if 2 <= stride <= 4 and offsets == [stride * lane for lane in range(self.lanes)]:
            return self.strided(node, base, stride, mask)
        gathered = self.wide(self.visit(at, mask))
        if mask is not None:  # element 0 always exists
            gathered = tirx.Select(mask, gathered, self.wide(index(0)))
        elif offsets and offsets == [offsets[1] * lane for lane in range(self.lanes)]:
            gathered = ramp(base, offsets[1], self.lanes)
        return tirx.BufferLoad(source, [gathered])

    def contiguous(self, node: Load, base: Expr, offsets: list[int], mask: Expr | None) -> Expr:
        """Neighbouring elements, each of which may serve several lanes in a row."""
        count, repeats = offsets[-1] + 1, offsets.count(0)
        at = ramp(base, 1, count)
        if mask is None or node.source.scope() == "local":
            loaded: Expr = tirx.BufferLoad(node.source, [at])
        else:
            if repeats > 1:
                last = self.lanes - 1
                sharers = (
                    [min(i * repeats + r, last) for i in range(count)] for r in range(repeats)
                )
                masks: list[Expr] = [tirx.Shuffle([mask], lanes) for lanes in sharers]
                mask = reduce(tirx.Or, masks)
            loaded = tirx.op.masked_load(vector_type(type_of(node), count), node.source, at, mask)
        return (
            loaded if repeats == 1 else let(loaded, lambda x: tirx.Shuffle([x] * repeats, offsets))
        )

    def blended(self, node: Load, base: Expr, runs: dict[int, int], mask: Expr | None) -> Expr:
        """Runs of neighbouring elements, by first lane and offset. Each is loaded under a mask."""
        lanes, value = self.names[self.lane], self.wide(tirx.const(0, type_of(node)))
        for first, end in pairwise([*runs, self.lanes]):
            on = all_of([lanes >= self.wide(index(first)), lanes < self.wide(index(end)), mask])
            assert on is not None
            loaded = self.contiguous(node, base + (runs[first] - first), [*range(self.lanes)], on)
            value = tirx.Select(on, loaded, value)
        return value

    def joined(self, node: Load, base: Expr, starts: list[int], mask: Expr | None) -> Expr:
        """Equal runs of neighbouring elements, each of which fills a register or a part of one."""
        run = self.lanes // len(starts)
        masks = (None if mask is None else part(mask, i * run, run) for i in range(len(starts)))
        runs = zip(starts, masks, strict=True)
        return join([self.contiguous(node, base + at, [*range(run)], on) for at, on in runs])

    def strided(self, node: Load, base: Expr, stride: int, mask: Expr | None) -> Expr:
        """Elements a little apart: load all from the first to the last, and pick them out."""
        count = self.lanes * stride
        if mask is None:
            wanted = ramp(index(0), 1, count) < tirx.Broadcast(index(count - stride + 1), count)
        else:
            picks = [self.lanes if i % stride else i // stride for i in range(count)]
            wanted = tirx.Shuffle([mask, tirx.Broadcast(tirx.const(False), count)], picks)
        type, at = vector_type(type_of(node), count), ramp(base, 1, count)
        loaded = tirx.op.masked_load(type, node.source, at, wanted)
        return tirx.Shuffle([loaded], list(range(0, count, stride)))

    def choice(self, node: ir.Call, mask: Expr | None) -> Expr:
        condition, then, otherwise = node.args
        uniform, varying = self.guard(condition, mask, node.ty.dtype.bits)
        value = self.visit(then, all_of((mask, varying)))
        if varying is not None:
            other = self.visit(otherwise, all_of((mask, tirx.Not(varying))))
            value = tirx.Select(varying, self.wide(value), self.wide(other))
        if uniform is None:
            return value
        return tirx.if_then_else(uniform, *self.alike([value, self.visit(otherwise, mask)]))

    def lane_test(self, node: Expr) -> Expr | None:
        """An ordering of the lane and a number, in one register, where indices fill four."""
        if not isinstance(node, tirx.LT | tirx.LE | tirx.GT | tirx.GE) or type_of(node.a) != INDEX:
            return None
        low, high = (node.a, node.b) if isinstance(node, tirx.LT | tirx.LE) else (node.b, node.a)
        if variables(node) & self.names.keys() != {self.lane} or find(node, ir.TensorLoad):
            return None
        margin = high - low + int(isinstance(node, tirx.LE | tirx.GE))
        step, start = stride_of(margin, self.lane), substitute(margin, {self.lane: index(0)})
        if step not in (1, -1) or not variables(start):
            return None
        type = "int16" if self.lanes == 32 else "int8"
        edge = self.wide(cast(clamp(start if step < 0 else 1 - start, 0, self.lanes), type))
        lanes = tirx.Ramp(tirx.const(0, type), tirx.const(1, type), self.lanes)
        return tirx.LT(lanes, edge) if step < 0 else tirx.GE(lanes, edge)

    def call(self, node: ir.Call, mask: Expr | None) -> Expr:
        named = [a for a in node.args if isinstance(a, ir.StringImm)]
        operands = self.alike([self.visit(a, mask) for a in node.args[len(named) :]])
        type = vector_type(type_of(node), lanes_of(operands[0]))
        return ir.Call(node.op, [*named, *operands], ret_ty=type)

    def visit(self, node: Expr, mask: Expr | None) -> Expr:
        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            return node
        if isinstance(node, tirx.Var):
            return self.names.get(node, node)
        if isinstance(node, ir.TensorLoad):
            return self.load(node, mask)
        if isinstance(node, ir.Call):
            return (
                self.choice(node, mask) if is_call(node, "if_then_else") else self.call(node, mask)
            )
        if isinstance(node, tirx.Let):
            value = self.visit(node.value, mask)
            name = self.names[node.var] = tirx.Var(node.var.name, value.ty)
            return tirx.Let(name, value, self.visit(node.body, mask))
        if isinstance(node, tirx.Cast):
            value = self.visit(node.value, mask)
            return tirx.Cast(vector_type(type_of(node), lanes_of(value)), value)
        if isinstance(node, tirx.Select):
            choices = (node.condition, node.true_value, node.false_value)
            return tirx.Select(*self.alike([self.visit(choice, mask) for choice in choices]))
        if isinstance(node, tirx.Not | tirx.BitwiseNot):
            return type(node)(self.visit(node.a, mask))
        if isinstance(node, tirx.FloorDiv | tirx.FloorMod) and self.lane in variables(node):
            base, offsets = self.pattern(node)
            if offsets is not None and not any(offsets):
                return base
            if offsets is not None:
                steps = [tirx.const(offset, type_of(node)) for offset in offsets]
                return tirx.Add(self.wide(base), tirx.Shuffle(steps, list(range(self.lanes))))
        assert is_binary(node)
        return type(node)(*self.alike([self.visit(node.a, mask), self.visit(node.b, mask)]))
