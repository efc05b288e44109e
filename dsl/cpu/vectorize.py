"""Lowering: loops marked as vectorized become vector code, with masks where lanes differ.

TVM's own pass gives up, and leaves a scalar loop, at a guard that differs between lanes unless
every access under it has the guard's own index. Ragged edges, padding and broadcast operands all
break that rule.
"""

import tvm_ffi
from tvm import ir, sym, tirx

from tilewright.dsl.cpu.edges import LANES
from tilewright.dsl.cpu.intrinsics.operation import part
from tilewright.dsl.cpu.memory import LINE, buffer
from tilewright.dsl.cpu.widening import Widener, ramp
from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Mutator,
    Stmt,
    Store,
    Var,
    analyzer_for,
    constant_of,
    find,
    index,
    lanes_of,
    let,
    sequence,
    size_variables,
    stride_of,
    substitute,
    type_of,
    variables,
)
from tilewright.dsl.expr.reductions import identity_of, step_parts


def vectorize(body: Stmt, lanes: int) -> Stmt:
    analyzer = analyzer_for({}, body)

    def visit(loop: tirx.For, mutator: Mutator) -> Stmt:
        if loop.kind == tirx.ForKind.VECTORIZED:
            return _strip_mine(loop, int(loop.annotations.get(LANES, lanes)), lanes, analyzer)
        if constant_of(loop.min) == 0:
            analyzer.bind(loop.loop_var, ir.Range(index(0), loop.extent))
        return mutator.default_mutate(loop)

    return tvm_ffi.structural_mutate(body, (tirx.For, visit))


def _strip_mine(loop: tirx.For, lanes: int, register: int, analyzer: sym.Analyzer) -> Stmt:
    """Whole vectors, then narrower ones down to a `register`, of which the last is masked."""
    statements = list(loop.body.seq) if isinstance(loop.body, tirx.SeqStmt) else [loop.body]
    hints = [s for s in statements if isinstance(s, tirx.Evaluate) and find(s, ir.TensorLoad)]
    extent, body = loop.extent, sequence(*statements[len(hints) :])
    if (length := constant_of(extent)) is not None:
        lanes = min(lanes, max(2, 1 << (length - 1).bit_length()))
    elif analyzer.const_int_bound(extent).max_value <= 1 and loop.loop_var not in variables(body):
        return tirx.IfThenElse(extent > 0, body, None)  # It is no reduction, but one lane or none.
    if size_variables(body):
        body = _undivided(body, loop.loop_var)
    before: list[Stmt] = []
    after: list[Stmt] = []
    lane, chunk = tirx.Var("lane", INDEX), tirx.Var("chunk", INDEX)
    analyzer.bind(lane, ir.Range(index(0), index(lanes)))
    if isinstance(body, Store) and loop.loop_var not in variables(body.indices):
        before, body, after = _by_lanes(body, lane, lanes)

    def vector(start: Expr, mask: Expr | None, width: int = lanes) -> Stmt:
        widener = Widener(lane, width, analyzer)
        moved = widener.out_of_divisions(substitute(body, {loop.loop_var: start + lane}))
        lines = [  # a prefetch is made once for each cache line
            substitute(hint, {loop.loop_var: start + at})
            for hint in hints
            for at in range(0, width, LINE * 8 // find(hint, ir.TensorLoad)[0].ty.dtype.bits)
        ]
        mask = widener.tail = None if mask is None else widener.visit(mask, None)
        return sequence(*lines, widener.statement(moved, mask))

    whole, rest = extent // lanes, extent % lanes
    if size_variables(extent) and analyzer.can_prove(extent < lanes):
        whole, rest = index(0), extent
    pieces = []
    if constant_of(whole) == 1:
        pieces.append(vector(index(0), None))
    elif constant_of(whole) != 0:
        analyzer.bind(chunk, ir.Range(index(0), whole))
        serial = tirx.ForKind.SERIAL
        pieces.append(tirx.For(chunk, index(0), whole, serial, vector(chunk * lanes, None)))
    if length is not None:
        start, width = length - length % lanes, lanes
        while left := length - start:
            while width > register and left <= width - register:
                width //= 2
            pieces.append(vector(index(start), lane < left if left < width else None, width))
            start += min(left, width)
    elif size_variables(extent):  # A register at a time, for as long as any lane is on.
        width = min(lanes, register)
        for at in range(0, min(lanes, int(analyzer.const_int_bound(rest).max_value)), width):
            tail = vector(whole * lanes + at, lane < rest - at, width)
            pieces.append(tirx.IfThenElse(rest > at, tail, None))
    elif constant_of(analyzer.simplify(rest)) != 0:
        pieces.append(tirx.IfThenElse(rest > 0, vector(whole * lanes, lane < rest), None))
    return sequence(*before, *pieces, *after)


def _undivided(body: Stmt, var: Var) -> Stmt:
    """`var // n < x` as `var < x * n`, and so for other orderings, since vectors divide slowly."""

    def compare(test: tirx.LT | tirx.LE | tirx.GE) -> Expr:
        divisions = [d for d in find(test, tirx.FloorDiv) if var.same_as(d.a)]
        by = constant_of(divisions[0].b) if len(divisions) == 1 else None
        if not by or type_of(test.a) != INDEX:
            return test
        q = tirx.Var("q", INDEX)
        margin = test.a - test.b if isinstance(test, tirx.GE) else test.b - test.a
        margin = tvm_ffi.structural_map(
            margin, (tirx.FloorDiv, lambda d: q if var.same_as(d.a) else d)
        )
        step, start = stride_of(margin, q), substitute(margin, {q: 0})
        if var in variables(margin) or step not in (1, -1):
            return test
        start = (start - int(isinstance(test, tirx.LT))) * by
        return start + var >= 0 if step == 1 else var < start + by

    return tvm_ffi.structural_map(body, ((tirx.LT, tirx.LE, tirx.GE), compare))


def _by_lanes(update: Store, lane: Var, lanes: int) -> tuple[list[Stmt], Stmt, list[Stmt]]:
    """Turn `x = x op term` into a partial result for each lane, combined as a tree at the end."""
    (reducer, earlier, term), type = step_parts(update.value), type_of(update.value)
    partial, all_lanes = buffer([lanes], type, "partial", "local"), [ramp(index(0), 1, lanes)]

    def fold(vector: Expr) -> Expr:
        half = lanes_of(vector) // 2
        if not half:
            return vector
        return let(vector, lambda v: fold(reducer(part(v, 0, half), part(v, half, half))))

    start = tirx.BufferStore(partial, tirx.Broadcast(identity_of(reducer, type), lanes), all_lanes)
    step = tirx.BufferStore(partial, reducer(partial[lane], term), [lane])
    total = reducer(earlier, fold(tirx.BufferLoad(partial, all_lanes)))
    end = tirx.BufferStore(update.buffer, total, update.indices)
    return [tirx.AllocBuffer(partial), start], step, [end]
