"""`Lines` as one launch, with every state in registers.

across      each thread takes a few adjacent lines through all their sweeps

along       a team of threads takes one line, a few adjacent steps for each thread at a time:
                a reduction:  each thread combines its terms, and at the end the team those
                a scan:       a prefix within each thread, then each warp, then the team
"""

from collections.abc import Sequence
from itertools import accumulate
from math import gcd, prod

from tvm import tirx

from tilewright.dsl.expr import (
    Expr,
    Tensor,
    Var,
    all_of,
    cast,
    is_argument,
    reads_in,
    shape_of,
    type_of,
    unflatten,
)
from tilewright.dsl.gpu.builder import Builder, G
from tilewright.dsl.gpu.grid import Grid
from tilewright.dsl.gpu.reductions import ThreadReduction
from tilewright.dsl.gpu.statements import Registers, bind, loop, select, when
from tilewright.dsl.patterns.lanes import best_lanes
from tilewright.dsl.patterns.lines import Lines
from tilewright.dsl.patterns.sweeps import Carry, Step, Sweep, Value, Write, values_in
from tilewright.problems.dtypes import DType
from tilewright.problems.sizes import factor, greatest, typical
from tilewright.problems.tensor import TensorSpec

_Known = dict[Expr, Expr]
_THREADS_PER_PROCESSOR = 2048
_TOGETHER = 32  # about so many threads access memory at once, even where a warp counts as one
_LEAST_BLOCK, _SCAN_WARPS = 128, 8
_STEPS_PER_THREAD, _MOST_STATES = 8, 16
_MOST_LOADS = 128


def launch_lines(
    loops: Builder[G], op: Lines, threads: int, vectors: int, along: bool | None, packing: bool
) -> None:
    """A team has at most so many `threads`, and each thread takes up to `vectors` elements."""
    if not greatest(op.count):
        return
    across = lanes_of_lines(loops, op, along)
    sweeps = [step for step, _ in op.walk() if isinstance(step, Sweep)]
    spare = loops.machine.threads * _THREADS_PER_PROCESSOR / max(1, typical(op.count))
    counts, team, width = dict(op.extents), 1, 1
    if across is not None:
        most = min(vectors, _MOST_STATES / max(1, op.states), 4 / spare)
        width = gcd(factor(counts[across]), _power_below(most))
        counts[across] = counts.pop(across) // width
    elif swept := [sweep for sweep in sweeps if sweep.takes_lanes]:
        steps = max(typical(sweep.extent) for sweep in swept) / vectors
        scans = any(carry.is_scan for sweep in swept for carry in sweep.carries)
        most = min(
            threads,
            loops.max_threads,
            _SCAN_WARPS * loops.grid_type.warp_size if scans else threads,
            steps,
        )
        team = _power_below(min(most, max(steps / _STEPS_PER_THREAD, spare, 8)))
    count = prod(counts.values())
    is_full = typical(count) * team >= loops.machine.threads * _LEAST_BLOCK
    block = max(team, _LEAST_BLOCK if is_full else _TOGETHER)
    with loops.launch(-(-count // (block // team)), block, packing=packing) as grid:
        first = cast(grid.block, grid.evaluate.index_type) * (block // team)
        position = bind(first + grid.thread // team)
        at = unflatten(tirx.min(position, count - 1), list(counts.values()))
        known: _Known = dict(zip(counts, map(bind, at), strict=True))
        each = [known]
        if across is not None:
            each = [known | {across: known[across] * width + lane} for lane in range(width)]
        thread = _Thread(
            loops, grid, team, vectors if across is None else None, 16 if is_full else 64
        )
        thread.run(op.steps, each, across, position < count)


def lanes_of_lines(loops: Builder[G], op: Lines, along: bool | None) -> Var | None:
    """The variable across whose lines threads lie, if any. What is not yet stored is row-major."""

    def spec(target: str | Tensor) -> TensorSpec:
        if isinstance(target, str) or is_argument(target) or target in loops.places:
            return loops.place(target).spec
        return TensorSpec.plain(shape_of(target), DType.F32)

    return best_lanes(op, spec, _TOGETHER, along)


def _held(value: Expr) -> Expr:
    """As `bind`, but hidden from TVM, whose intervals fail on a product of choices of floats."""
    return Registers.of([value])[0]


def _power_below(size: float) -> int:
    return 1 << max(int(size), 1).bit_length() - 1


class _Thread:
    """Writes one thread's code. Its lanes lie along sweeps if it is given `vectors`.

    A serial sweep loads for up to `batch` steps at once, which few threads need most.
    """

    def __init__(
        self, loops: Builder[G], grid: Grid, team: int, vectors: int | None, batch: int
    ) -> None:
        self._place, self._grid, self._evaluate = loops.place, grid, grid.evaluate
        self._team, self._vectors, self._batch = team, vectors, batch
        self._member = bind(grid.thread % team)
        self._named: set[Expr] = set()
        self._registers: dict[Var, Registers] = {}
        self._totals: dict[Var, ThreadReduction] = {}

    def run(
        self,
        steps: Sequence[Step],
        each: list[_Known],
        var: Var | None,
        is_live: Expr,
        is_inside: Expr | None = None,
    ) -> None:
        """`each` has what is known in each lane of `var`, and gains what the steps name."""
        is_along = self._vectors is not None and var is not None
        for step in steps:
            if isinstance(step, Sweep):
                if self._vectors is not None and step.takes_lanes:
                    self._along(step, each[0], is_live)
                else:
                    self._serial(step, each, var, is_live)
            elif isinstance(step, Value):
                self._name(each, [step.var], self._values([step.value], each, var))
            elif isinstance(step, Write):
                values = [x for (x,) in self._values([step.value], each, var)]
                is_writer = (
                    tirx.EQ(self._member, 0) if self._team > 1 and var is None else is_inside
                )
                with when(all_of([is_live, is_writer])):
                    self._write(step, each, var, values)
            elif not is_along:
                for lane, values in enumerate(self._values(step.step, each, var)):
                    for state, value in zip(step.state, values, strict=True):
                        self._registers[state][lane] = value
            else:
                terms = self._values(step.terms, each, var)
                if is_inside is not None:
                    terms = [self._chosen(is_inside, x, self._identity(step)) for x in terms]
                if step.is_scan:
                    self._name(each, step.state, [[x] for x in self._prefix(step, terms)])
                for lane in () if step.is_scan else terms:
                    self._totals[step.state[0]].add(lane)

    def _serial(self, sweep: Sweep, each: list[_Known], var: Var | None, is_live: Expr) -> None:
        for carry in sweep.carries:
            firsts = zip(*self._values(carry.first, each, var), strict=True)
            held = [Registers.of(values) for values in firsts]
            self._registers |= zip(carry.state, held, strict=True)
            self._name(each, carry.state, list(zip(*held, strict=True)))
        is_leaf = not any(isinstance(step, Sweep) for step in sweep.steps)
        nodes = [node for step in sweep.steps for node in values_in(step)]
        loads = len(each) * sum(len(reads_in(node)) for node in nodes)
        most = min(_MOST_LOADS / max(1, loads), self._batch, typical(sweep.extent))
        batch, zero = _power_below(most) if is_leaf else 1, cast(0, self._evaluate.index_type)
        whole = sweep.extent // batch * batch
        for start, stop, count in (0, whole, batch), (whole, sweep.extent, 1):
            if start == stop:
                continue
            with loop(zero + start, stop, count) as k:
                # All loads come first, since the compiler will not move one above a store.
                turns = [[known | {sweep.var: k + i} for known in each] for i in range(count)]
                along = sweep.var if var is None else var
                for turn in [self._loaded(nodes, turn, along) for turn in turns]:
                    self.run(sweep.steps, turn, var, is_live)
                if self._team > self._grid.warp_size and not is_leaf:  # It shares memory again.
                    self._grid.sync()

    def _along(self, sweep: Sweep, known: _Known, is_live: Expr) -> None:
        width, length = gcd(factor(sweep.extent), self._vectors or 1), sweep.extent
        for carry in sweep.carries:
            if carry.is_scan:
                self._registers[carry.state[0]] = Registers.of(
                    [self._evaluate(carry.first[0], known)]
                )
            else:
                self._totals[carry.state[0]] = ThreadReduction(self._evaluate, carry.combiner)
        stride, named = self._team * width, set(self._named)
        self._named.clear()  # What is named so far is the same in every lane.
        with loop(cast(0, self._evaluate.index_type), length, stride, 4) as first:
            start, is_inside = bind(first + self._member * width), None
            if length % stride != 0:
                is_inside, start = bind(start < length), bind(tirx.min(start, length - width))
            each = [known | {sweep.var: start + lane} for lane in range(width)]
            self.run(sweep.steps, each, sweep.var, is_live, is_inside)
        self._named = named
        for carry in sweep.carries:
            if carry.is_scan:
                known[carry.state[0]] = self._registers[carry.state[0]][0]
            else:
                self._totals[carry.state[0]].all_reduce(self._team)
                known |= zip(carry.state, self._totals[carry.state[0]].values, strict=True)

    def _prefix(self, carry: Carry, terms: list[list[Expr]]) -> list[Expr]:
        """The scan's value in each lane. Its register moves on past the whole team's terms."""
        grid, nothing, state = self._grid, self._identity(carry), self._registers[carry.state[0]]
        span = min(self._team, grid.warp_size)
        rank = self._member % span

        def combined(a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
            assert carry.combiner is not None
            known = dict(zip([*carry.combiner.lhs, *carry.combiner.rhs], [*a, *b], strict=True))
            return [_held(self._evaluate(result, known)) for result in carry.combiner.result]

        def after(value: Expr, total: Sequence[Expr]) -> Expr:
            return combined([*nothing[:-1], value], total)[-1]

        def earlier(values: Sequence[Expr], by: int) -> list[Expr]:
            moved = [grid.shuffle(x, tirx.max(grid.lane - by, 0), xor=False) for x in values]
            return self._chosen(rank >= by, moved, nothing)

        own = list(accumulate(terms, combined))
        total = own[-1]
        for bit in range(span.bit_length() - 1):
            total = combined(earlier(total, 1 << bit), total)
        start = last = bind(state[0])
        if (warps := self._team // span) == 1:
            last = after(
                last, [grid.shuffle(x, grid.lane - rank + span - 1, xor=False) for x in total]
            )
        else:
            slots = [grid.shared(8 * grid.threads // span) for _ in total]
            with when(tirx.EQ(rank, span - 1)):
                for slot, value in zip(slots, total, strict=True):
                    grid.write_shared(slot + 8 * grid.warp, Registers.of([value]))
            grid.sync()
            for warp in range(warps):
                theirs = [Registers(1, type_of(value)) for value in total]
                for slot, register in zip(slots, theirs, strict=True):
                    grid.read_shared(slot + 8 * (grid.warp // warps * warps + warp), register)
                (start,) = self._chosen(tirx.EQ(self._member // span, warp), [last], [start])
                last = after(last, [register[0] for register in theirs])
            grid.sync()
        start = after(start, earlier(total, 1))
        values = [after(start, each) for each in own]
        state[0] = last
        return values

    def _identity(self, carry: Carry) -> list[Expr]:
        assert carry.combiner is not None
        return [self._evaluate(x, {}) for x in carry.combiner.identity_element]

    def _chosen(self, condition: Expr, a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        return [_held(select(condition, x, y)) for x, y in zip(a, b, strict=True)]

    def _name(self, each: list[_Known], names: list[Var], values: Sequence[Sequence[Expr]]) -> None:
        self._named.update(names)
        for known, lane in zip(each, values, strict=True):
            known |= zip(names, lane, strict=True)

    def _values(self, nodes: list[Expr], each: list[_Known], var: Var | None) -> list[list[Expr]]:
        """Those of each lane. What lies side by side is loaded as a vector."""
        each = each if var is None or len(each) == 1 else self._loaded(nodes, each, var)
        return [[_held(self._evaluate(node, known)) for node in nodes] for known in each]

    def _loaded(self, nodes: list[Expr], each: list[_Known], var: Var) -> list[_Known]:
        """With what the nodes read, but at indices that are named, and may differ in each lane."""
        plain = [{v: x for v, x in known.items() if v not in self._named} for known in each]
        loaded = self._evaluate.preload(nodes, plain, var)
        return [a | b for a, b in zip(each, loaded, strict=True)]

    def _write(self, write: Write, each: list[_Known], var: Var | None, values: list[Expr]) -> None:
        place, evaluate = self._place(write.target), self._evaluate
        if var is None:
            evaluate.store(place, bind(evaluate.offset(place, write.at, each[0])), values)
        else:
            evaluate.store_lanes(place, write.at, each, var, values)
