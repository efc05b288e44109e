"""Reductions: unrolled into an expression, or looped over by a team of threads."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import gcd, inf, prod

from tvm import ir, te, tirx

from tilewright.dsl.expr import (
    Expr,
    Tensor,
    Var,
    as_read,
    cast,
    element,
    find,
    index,
    inline,
    is_reduction,
    map_reads,
    simplify,
    size_in,
    substitute,
    type_of,
    unflatten,
    variables,
)
from tilewright.dsl.expr.reductions import extents_of
from tilewright.dsl.gpu.builder import Builder, G
from tilewright.dsl.gpu.evaluate import VECTOR_BITS, Evaluator, is_contiguous, offset_of
from tilewright.dsl.gpu.grid import GlobalTensor
from tilewright.dsl.gpu.statements import Registers, bind, loop, when
from tilewright.dsl.patterns.contraction import Axes, factors_of
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import factor, generic, greatest, ranges_in, smaller
from tilewright.problems.tensor import TensorSpec

_THREADS_PER_PROCESSOR = 2048
_THREADS_PER_LINE = 8  # whose vectors together cover a cache line


def terms_of(node: Expr) -> list[Expr]:
    """What a `Reduce` combines, with the identity wherever its condition fails."""
    if isinstance(node.condition, tirx.IntImm):
        return list(node.source)
    pairs = zip(node.source, node.combiner.identity_element, strict=True)
    return [tirx.if_then_else(node.condition, term, identity) for term, identity in pairs]


def exactly(problem: Problem, node: Expr) -> tuple[Expr, list[Expr]]:
    """A `Reduce`, and scales for its result. Products of scaled integers are added as integers."""
    types = [problem.inputs[name].type for name in ("src", "wei") if name in problem.inputs]
    scaled_integers = len(types) == 2 and all(type.is_integer for type in types)
    if not scaled_integers or type_of(node) == "int32" or problem.driver == "custom":
        return node, []
    k = extents_of(node)
    a, b = factors_of(inline(node.source[0]), Axes(k), problem)
    scales = [scale for scale in (a.scale, b.scale) if scale is not None]
    if not (a.is_integer and b.is_integer) or any(variables(s) & k.keys() for s in scales):
        return node, []
    return te.sum(a.unscaled() * b.unscaled(), axis=list(node.axis)), scales


def scaled(total: Expr, *scales: Expr | None) -> Expr:
    """A sum as a float32, times each of the scales that is not None. With none, it stays as it
    is."""
    for scale in scales:
        total = total if scale is None else cast(total, "float32") * scale
    return total


def expanded(loops: Builder[G], value: Expr) -> Expr:
    """An expression over stored tensors alone. Reductions, of one value each, are unrolled."""

    def unrolled(tensor: Tensor, at: list[Expr]) -> Expr | None:
        if not is_reduction(tensor) or tensor in loops.places:
            return None
        node, scales = exactly(loops.problem, element(tensor, at))
        combiner, extents = node.combiner, extents_of(node)
        term, total = expanded(loops, terms_of(node)[0]), combiner.identity_element[0]
        for point in product(*map(range, extents.values())):
            each = substitute(term, dict(zip(extents, map(index, point), strict=True)))
            combined = tirx.Let(combiner.rhs[0], each, combiner.result[0])
            total = tirx.Let(combiner.lhs[0], total, combined)
        return scaled(total, *scales)

    return map_reads(inline(value, lambda t: is_reduction(t) or t in loops.places), unrolled)


def largest_read(
    place: Callable[[Tensor], GlobalTensor], node: Expr
) -> tuple[TensorSpec, list[Expr]] | None:
    reads = (read for call in find(node, ir.Call) if (read := as_read(call)))
    located = [(place(tensor).spec, at) for tensor, at in reads]
    return max(located, key=lambda each: generic(each[0].nbytes), default=None)


def first_step(place: Callable[[Tensor], GlobalTensor], node: Expr, var: Var) -> int:
    """How many elements one step of a variable moves in the largest tensor that an expression
    reads, or 0 if that is not known. `place` is `loops.place`."""
    if (main := largest_read(place, node)) is None:
        return 0
    offset = offset_of(*main)
    origin = dict.fromkeys(variables(offset), index(0))
    moved = substitute(offset, origin | {var: index(1)}) - substitute(offset, origin)
    return abs(generic(size_in(simplify(moved)) or 0))


def widest(loops: Builder[G], node: Expr, *also: TensorSpec) -> int:
    """How many lanes fill a vector of the largest tensor that an expression reads."""
    specs = [*(largest_read(loops.place, node) or ())[:1], *also]
    largest = max(specs, key=lambda spec: generic(spec.nbytes), default=None)
    return VECTOR_BITS // max(8, largest.type.bits) if largest else 1


class GridReduction:
    """A `Reduce`, taken in `steps` vectors of `lanes` along whichever axis is contiguous."""

    def __init__(self, loops: Builder[G], node: Expr) -> None:
        node, self.scales = exactly(loops.problem, node)
        self._loops, self.combiner = loops, node.combiner
        self.terms = [expanded(loops, term) for term in terms_of(node)]
        main, extents = largest_read(loops.place, self.terms[0]), extents_of(node)
        order = [list(extents)[i] for i in self.in_memory_order(list(extents))]
        self._extents = {
            var: extents[var] for var in sorted(order, key=lambda v: extents[v] not in (0, 1))
        }
        self._along = list(self._extents)[-1]
        self.lanes = gcd(factor(extents[self._along]), widest(loops, self.terms[0]))
        while self.lanes > 1 and not (main and is_contiguous(*main, self._along, self.lanes)):
            self.lanes //= 2
        self._extents[self._along] //= self.lanes
        self.steps = prod(self._extents.values())

    def in_memory_order(self, axes: Sequence[Var]) -> list[int]:
        """Positions of the axes, from the one that moves furthest in the largest tensor read."""
        return sorted(range(len(axes)), key=lambda i: -(self._stride(axes[i]) or inf))

    def team_sizes(self, count: int, threads: int) -> Iterator[int]:
        """Enough threads for each of `count` results to fill the GPU and, where the terms lie
        side by side, to read whole cache lines. If that depends on a call's sizes, there are
        several, and the launches of each turn serve only the calls that it suits."""
        room = self._loops.machine.threads * _THREADS_PER_PROCESSOR
        least = _THREADS_PER_LINE if self._stride(self._along) == 1 else 1
        if not ranges_in([count, self.steps]):
            team = min(max(room // count, least), self.steps // 2, threads)
            yield 1 << max(team, 1).bit_length() - 1
            return
        unserved = 1  # It is positive in the calls that no larger team has taken.
        for team in sorted({threads, 32, _THREADS_PER_LINE, 1}, reverse=True):
            suits = self.steps - team + 1 if team > 1 else 1
            suits = suits if team <= least else smaller(suits, 2 * room - count * team + 1)
            if greatest(wanted := smaller(unserved, suits)) > 0:
                with self._loops.only_if(wanted):
                    yield team
            unserved = smaller(unserved, 1 - suits)

    def load(
        self, evaluate: Evaluator, known: dict[Expr, Expr], step: Expr
    ) -> list[dict[Expr, Expr]]:
        *outer, inner = unflatten(step, list(self._extents.values()))
        values = zip(self._extents, [*outer, inner * self.lanes], strict=True)
        known = known | {var: bind(i) for var, i in values}
        return evaluate.lanes(self.terms[0], known, self._along, self.lanes)

    def _stride(self, var: Var) -> int:
        return first_step(self._loops.place, self.terms[0], var)


class ThreadReduction:
    """A thread's running results of a declared reduction, which start at its `identities`."""

    def __init__(self, evaluate: Evaluator, combiner: Expr) -> None:
        self._evaluate, self._combiner = evaluate, combiner
        self.identities = [evaluate(identity, {}) for identity in combiner.identity_element]
        self._totals = [Registers.of([identity]) for identity in self.identities]

    @property
    def values(self) -> list[Expr]:
        """The results so far."""
        return [total[0] for total in self._totals]

    def add(self, terms: Sequence[Expr]) -> None:
        """Combine one more term into each result."""
        combiner = self._combiner
        operands = zip(
            [*combiner.lhs, *combiner.rhs], [*self.values, *map(bind, terms)], strict=True
        )
        known = dict(operands)
        self._set([bind(self._evaluate(result, known)) for result in combiner.result])

    def all_reduce(self, team: int) -> None:
        """Combine the results of each `team` of adjacent threads, a power of two, and leave the
        same in all of them. Within a warp it shuffles, and beyond one it uses shared memory."""
        grid = self._evaluate.grid
        self._butterfly(min(team, grid.warp_size))
        if (warps := team // grid.warp_size) > grid.warp_size:
            self._in_two_rounds(warps)
            return
        if warps > 1:
            slots = [
                (grid.shared(8 * grid.threads // grid.warp_size), total) for total in self._totals
            ]
            with when(grid.lane == 0):
                for slot, total in slots:
                    grid.write_shared(slot + 8 * grid.warp, total)
            grid.sync()
            other = grid.warp // warps * warps + grid.lane % warps
            for slot, total in slots:
                grid.read_shared(slot + 8 * other, total)
            self._butterfly(warps)
        if team > 1:  # A combiner need not round alike with its operands swapped.
            self._set([grid.shuffle(x, grid.lane // team * team, xor=False) for x in self.values])

    @staticmethod
    def down_columns(reductions: Sequence["ThreadReduction"], width: int) -> None:
        """Combine the results of the block's threads that lie a multiple of `width` apart, a power
        of two, and leave them in its first `width` threads. The reductions share one barrier."""
        grid = reductions[0]._evaluate.grid
        for each in reductions:
            each._butterfly(grid.warp_size, width)
        if (apart := max(width, grid.warp_size)) == grid.threads:
            return
        slots = []
        for each in reductions:
            size = int(each._totals[0].type[-2:]) // 8
            slots.append((grid.shared(size * grid.threads) + size * grid.thread, size))
            grid.write_shared(slots[-1][0], each._totals[0])
        grid.sync()
        with when(grid.thread < width), loop(apart, grid.threads, apart, 4) as other:
            for each, (slot, size) in zip(reductions, slots, strict=True):
                grid.read_shared(slot + size * other, term := Registers(1, each._totals[0].type))
                each.add([term[0]])

    def _in_two_rounds(self, warps: int) -> None:
        """For more warps than one has lanes. A few each combine some of the warps' results in
        shared memory, and then every thread combines those few, in the same order."""
        grid, few = self._evaluate.grid, warps if warps <= 8 else 1 << warps.bit_length() // 2
        sizes = [int(total.type[-2:]) // 8 for total in self._totals]
        slots = [(grid.shared(n * grid.threads // grid.warp_size), n) for n in sizes]

        def publish() -> None:
            for (slot, size), total in zip(slots, self._totals, strict=True):
                grid.write_shared(slot + size * grid.warp, total)

        def read(warp: Expr) -> list[Expr]:
            terms = [Registers(1, total.type) for total in self._totals]
            for (slot, size), term in zip(slots, terms, strict=True):
                grid.read_shared(slot + size * warp, term)
            return [term[0] for term in terms]

        with when(grid.lane == 0):
            publish()
        grid.sync()
        if few < warps:
            with when(tirx.all(grid.lane == 0, grid.warp % warps < few)):
                with loop(few, warps, few) as apart:
                    self.add(read(grid.warp + apart))
                publish()
            grid.sync()
        self._set(read(first := bind(grid.warp // warps * warps)))
        with loop(1, few) as other:
            self.add(read(first + other))

    def _butterfly(self, lanes: int, apart: int = 1) -> None:
        for bit in range(apart.bit_length() - 1, lanes.bit_length() - 1):
            self.add([self._evaluate.grid.shuffle(value, 1 << bit) for value in self.values])

    def _set(self, values: Sequence[Expr]) -> None:
        for total, value in zip(self._totals, values, strict=True):
            total[0] = value
