"""`Lines` as vector code, with every state in registers.

across      for each vector of lines:  for k: state[lanes] = step(state[lanes], k)

along       for each line:  for each vector of k:
                a reduction:  partial[lanes] = combine(partial[lanes], terms[lanes])
                a scan:       values[lanes] = combine(last value, prefix(terms[lanes]))
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from tvm import ir, tirx

from tilewright.dsl.cpu.intrinsics.operation import part
from tilewright.dsl.cpu.memory import LINE, Memory, buffer
from tilewright.dsl.cpu.regions import Code, Loop
from tilewright.dsl.cpu.stream.assignment import VectorConfig
from tilewright.dsl.cpu.widening import Widener
from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Load,
    Stmt,
    Tensor,
    Tree,
    Var,
    analyzer_for,
    clamp,
    index,
    lanes_of,
    map_reads,
    read,
    reads_in,
    sequence,
    shape_of,
    substitute,
    type_of,
    unflatten,
    variables,
)
from tilewright.dsl.patterns.lanes import best_lanes, runs_along
from tilewright.dsl.patterns.lines import Lines
from tilewright.dsl.patterns.sweeps import Carry, Step, Sweep, Value, Write, accesses, is_gather
from tilewright.problems.sizes import Size, greatest, least, typical
from tilewright.problems.tensor import TensorSpec
from tilewright.targets.sizes import ceil_div

_STATE_REGISTERS = 16
_MOST_ROWS_AHEAD, _MOST_STRIDES_AHEAD = 64, 16


@dataclass(frozen=True)
class _Lanes:
    """So many values of a variable at once. Those outside the `mask` do not exist."""

    var: Var
    start: Expr
    width: int
    mask: Expr | None = None


def region_for(
    memory: Memory, op: Lines, config: VectorConfig, along: bool | None, prefetch: int
) -> Loop:
    """`prefetch` is in bytes. The lanes lie `along` each line or not, or if None as suits."""
    code = _Code(memory, op, config, prefetch)
    across = best_lanes(op, code.spec, config.lanes, along)
    threads = config.threads_for(op.work)
    task, counts, lanes = tirx.Var("task", INDEX), dict(op.extents), None
    if across is not None:
        width = _width_across(op, across, replace(config, threads=threads))
        counts[across] = ceil_div(op.extents[across], width)
    at = dict(zip(counts, unflatten(task, list(counts.values())), strict=True))
    if across is not None:
        size, start = op.extents[across], tirx.Var("start", INDEX)
        first, mask = at.pop(across) * width, None
        if least(size) >= width:  # The last vector is shifted inwards, and repeats some lines.
            first = first if size % width == 0 else tirx.min(first, index(size - width))
        else:
            mask = code.lane < (index(size) - start if isinstance(size, Size) else index(size))
        at[start], lanes = first, _Lanes(across, start, width, mask)
    body = code.block(op.steps, lanes, dict(op.extents))
    lines = "lines" if lanes is None else f"vectors of {lanes.width} lines"
    outline = [f"# {lines}", *_outline(op.steps, along=lanes is None)]
    whole = Code(sequence(*map(tirx.AllocBuffer, code.cells), body), outline)
    return Loop(task, prod(counts.values()), [whole], at, threads=threads)


def _width_across(op: Lines, across: Var, config: VectorConfig) -> int:
    """As wide as leaves the states in registers, few lanes unused, and work for every thread."""
    size, others = (max(1, typical(n)) for n in (op.extents[across], op.count))
    width = config.width
    while width > config.lanes:
        tasks = ceil_div(size, width) * (others // size)
        padded = ceil_div(tasks, config.threads) * config.threads * width
        if op.states * width <= _STATE_REGISTERS * config.lanes and padded <= 1.2 * others:
            break
        width //= 2
    return min(width, _power_above(greatest(op.extents[across])))


def _power_above(size: int) -> int:
    return max(2, 1 << (size - 1).bit_length())


class _Code:
    """Each variable lives in a cell on the stack, which LLVM makes a register."""

    def __init__(self, memory: Memory, op: Lines, config: VectorConfig, prefetch: int) -> None:
        self.memory, self.config, self._prefetch = memory, config, prefetch
        self.lane, self.cells = tirx.Var("lane", INDEX), list[tirx.Buffer]()
        self._held: dict[Var, Load] = {}
        self._outer = op.extents

    def spec(self, target: str | Tensor) -> TensorSpec:
        return self.memory.specs[target if isinstance(target, str) else target.name]

    def block(self, steps: Sequence[Step], lanes: _Lanes | None, loops: Mapping[Var, int]) -> Stmt:
        """`loops` are those around the steps, outermost first."""
        code = list(self._prefetches(steps, lanes, loops)) if lanes and self._prefetch else []
        for step in steps:
            if isinstance(step, Value):
                code.append(self._hold(step.var, self._value(step.value, lanes)))
            elif isinstance(step, Write):
                code.append(self._write(step, lanes))
            elif isinstance(step, Sweep):
                code.append(self._sweep(step, lanes, {**loops, step.var: step.extent}))
            elif lanes and lanes.var.same_as(list(loops)[-1]):
                code += (self._prefix if step.is_scan else self._partial)(step, lanes)
            else:
                code += self._update(step.state, [self._value(x, lanes) for x in step.step])
        return sequence(*code)

    def _sweep(self, sweep: Sweep, lanes: _Lanes | None, loops: Mapping[Var, int]) -> Stmt:
        is_along, carries = lanes is None and sweep.takes_lanes, sweep.carries
        width = self._width_along(sweep) if is_along else lanes.width if lanes else 1
        pairs = (pair for carry in carries for pair in zip(carry.state, carry.first, strict=True))
        code = [self._hold(var, _wide(self._value(x, lanes), width)) for var, x in pairs]
        if not is_along:
            return sequence(
                *code, _loop(sweep.var, sweep.extent, self.block(sweep.steps, lanes, loops))
            )
        chunk, whole, rest = tirx.Var("chunk", INDEX), sweep.extent // width, sweep.extent % width
        if greatest(whole):
            body = self.block(sweep.steps, _Lanes(sweep.var, chunk * width, width), loops)
            code.append(_loop(chunk, whole, body))
        if rest != 0:
            tail = _Lanes(sweep.var, index(whole * width), width, self.lane < index(rest))
            body = self.block(sweep.steps, tail, loops)
            code.append(body if least(rest) > 0 else tirx.IfThenElse(index(rest) > 0, body, None))
        for carry in carries:
            totals: list[Expr] = [self._held[var] for var in carry.state]
            while not carry.is_scan and (half := lanes_of(totals[0]) // 2):
                halves = ([part(x, start, half) for x in totals] for start in (0, half))
                totals = self._cells(self._combined(carry, *halves), code)
            lasts = (part(x, lanes_of(x) - 1, 1) for x in totals)
            code += [self._hold(var, x) for var, x in zip(carry.state, lasts, strict=True)]
        return sequence(*code)

    def _width_along(self, sweep: Sweep) -> int:
        """A prefix takes more steps for each lane the wider it is."""
        states = sum(len(carry.state) for carry in sweep.carries)
        most = 1 if any(carry.is_scan for carry in sweep.carries) else 4 if states < 2 else 2
        width = self.config.lanes * min(self.config.vectors, most)
        while width > self.config.lanes and 2 * width > typical(sweep.extent):
            width //= 2
        return min(width, _power_above(greatest(sweep.extent)))

    def _partial(self, carry: Carry, lanes: _Lanes) -> list[Stmt]:
        values = [_wide(self._value(x, lanes), lanes.width) for x in carry.step]
        if (mask := self._widener(lanes).tail) is not None:
            pairs = zip(values, carry.state, strict=True)
            values = [tirx.Select(mask, value, self._held[var]) for value, var in pairs]
        return self._update(carry.state, values)

    def _prefix(self, carry: Carry, lanes: _Lanes) -> list[Stmt]:
        """The state is the last lane of the values before. Lanes that do not exist repeat it."""
        assert carry.combiner is not None
        width, mask, code = lanes.width, self._widener(lanes).tail, list[Stmt]()
        nothing = [_wide(x, width) for x in carry.combiner.identity_element]
        terms = [_wide(self._value(x, lanes), width) for x in carry.terms]
        if mask is not None:
            terms = [tirx.Select(mask, *pair) for pair in zip(terms, nothing, strict=True)]
        terms = self._cells(terms, code)
        for bit in range(width.bit_length() - 1):
            picks = list(range(width - (1 << bit), 2 * width - (1 << bit)))
            earlier = [tirx.Shuffle(list(pair), picks) for pair in zip(nothing, terms, strict=True)]
            terms = self._cells(self._combined(carry, earlier, terms), code)
        held = self._held[carry.state[0]]
        last = tirx.Shuffle([held], [width - 1] * width)
        return [*code, _assign(held, self._combined(carry, [*nothing[:-1], last], terms)[-1])]

    def _combined(self, carry: Carry, a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        assert carry.combiner is not None
        width = lanes_of(a[0])
        widener = Widener(self.lane, width, analyzer_for({}))
        widener.names |= zip([*carry.combiner.lhs, *carry.combiner.rhs], [*a, *b], strict=True)
        return [_wide(widener.visit(x, None), width) for x in carry.combiner.result]

    def _update(self, state: Sequence[Var], values: Sequence[Expr]) -> list[Stmt]:
        code: list[Stmt] = []
        values = self._cells(values, code) if state[1:] else values
        cells = (self._held[var] for var in state)
        return code + [
            _assign(cell, _wide(x, lanes_of(cell))) for cell, x in zip(cells, values, strict=True)
        ]

    def _cells(self, values: Sequence[Expr], code: list[Stmt]) -> list[Expr]:
        """The values, computed once by statements that are added to the code."""
        cells = [self._cell(value) for value in values]
        code += map(_assign, cells, values)
        return list(cells)

    def _cell(self, value: Expr) -> Load:
        self.cells.append(buffer([1], type_of(value), "cell", "local"))
        return self.cells[-1][index(0)]

    def _hold(self, var: Var, value: Expr) -> Stmt:
        self._held[var] = self._cell(value)
        return _assign(self._held[var], value)

    def _widener(self, lanes: _Lanes | None) -> Widener:
        width = lanes.width if lanes else 1
        widener = Widener(self.lane, width, analyzer_for({self.lane: max(width, 2)}))
        widener.names |= {var: cell for var, cell in self._held.items() if lanes_of(cell) > 1}
        if lanes and lanes.mask is not None:
            widener.tail = widener.visit(lanes.mask, None)
        return widener

    def _located(self, node: Tree, lanes: _Lanes | None) -> Tree:
        """In terms of loads, of the lane, and of the variables that differ between lanes."""
        node = self.memory.resolve(node)
        values: dict[Var, Expr] = {v: x for v, x in self._held.items() if lanes_of(x) == 1}
        return substitute(node, values | ({lanes.var: lanes.start + self.lane} if lanes else {}))

    def _value(self, value: Expr, lanes: _Lanes | None) -> Expr:
        widener = self._widener(lanes)
        return widener.visit(self._located(value, lanes), widener.tail)

    def _write(self, write: Write, lanes: _Lanes | None) -> Stmt:
        name = write.target if isinstance(write.target, str) else write.target.name
        store = self._located(self.memory.store(name, write.at, write.value), lanes)
        widener = self._widener(lanes)
        if lanes:
            return widener.statement(store, widener.tail)
        return tirx.BufferStore(store.buffer, widener.visit(store.value, None), store.indices)

    def _prefetches(
        self, steps: Sequence[Step], lanes: _Lanes, loops: Mapping[Var, int]
    ) -> Iterator[Stmt]:
        """For the vectors that these steps access by data, or at a stride, some steps from now."""
        seen: list[Expr] = []
        for target, at in (access for step in steps for access in accesses(step)):
            spec, used = self.spec(target), variables(at)
            moving = [var for var in loops if var in used and not var.same_as(lanes.var)]
            if not (runs_along(spec, at, lanes.var) and moving and used <= loops.keys()):
                continue
            is_strided = moving[-1].same_as(list(loops)[-1]) and moving[-1] not in self._outer
            may_be_empty = any(least(prod(shape_of(t))) < 1 for i in at for t, _ in reads_in(i))
            if not (is_gather(at) or is_strided) or spec.type.bits < 8 or may_be_empty:
                continue
            size = spec.type.bits // 8
            most = _MOST_ROWS_AHEAD if is_gather(at) else _MOST_STRIDES_AHEAD
            ahead = min(ceil_div(self._prefetch, lanes.width * size), most)
            at = substitute(at, _advanced(moving, loops, ahead, wraps=is_gather(at)))
            at = map_reads(at, _inside)
            name = target if isinstance(target, str) else target.name
            first = self.memory.resolve(at)
            for offset in range(0, lanes.width, LINE // size):
                load = self.memory.bits(name, substitute(first, {lanes.var: lanes.start + offset}))
                if not any(ir.prim.expr_deep_equal(load, other) for other in seen):
                    seen.append(load)
                    address = tirx.address_of(load)
                    yield tirx.Evaluate(
                        tirx.call_llvm_intrin("void", "llvm.prefetch", address, 0, 2, 1)
                    )


def _advanced(
    moving: Sequence[Var], loops: Mapping[Var, int], ahead: int, wraps: bool
) -> dict[Var, Expr]:
    """The innermost of some variables, so many steps on. Past its end, the one outside it moves."""
    *outer, inner = moving
    if not (outer and wraps):
        return {inner: inner + ahead}
    whole, rest = divmod(ahead, max(1, typical(loops[inner])))
    is_past = inner + rest >= index(loops[inner])
    return {
        inner: tirx.Select(is_past, inner + rest - index(loops[inner]), inner + rest),
        outer[-1]: outer[-1] + tirx.Select(is_past, index(whole + 1), index(whole)),
    }


def _inside(tensor: Tensor, at: list[Expr]) -> Expr:
    """A prefetch may miss its tensor, but a read that gives its address may not."""
    return read(
        tensor, *(clamp(i, 0, index(n - 1)) for i, n in zip(at, shape_of(tensor), strict=True))
    )


def _wide(value: Expr, lanes: int) -> Expr:
    return value if lanes_of(value) == lanes else tirx.Broadcast(value, lanes)


def _assign(cell: Load, value: Expr) -> Stmt:
    return tirx.BufferStore(cell.source, value, cell.indices)


def _loop(var: Var, extent: int, body: Stmt) -> Stmt:
    return tirx.For(var, index(0), index(extent), tirx.ForKind.SERIAL, body)


def _outline(steps: Sequence[Step], along: bool) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Sweep):
            kind = "vectorized " * (along and step.takes_lanes)
            yield f"{kind}for {step.var.name} in range({step.extent}):"
            yield from (f"  {line}" for line in dict.fromkeys(_outline(step.steps, along)))
        elif isinstance(step, Carry):
            yield "scan in registers" if step.is_scan else f"{step.state[0].name} += ..."
        elif isinstance(step, Write):
            yield f"{getattr(step.target, 'name', step.target)} = ..."
