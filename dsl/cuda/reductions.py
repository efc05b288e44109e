"""Reductions: unrolled into an expression, or walked by a team of threads."""

from collections.abc import Callable, Sequence
from itertools import product
from math import gcd, prod
from typing import Any

from tvm import ir, te, tirx

from tilewright.dsl.cuda import ptx
from tilewright.dsl.cuda.evaluate import VECTOR_BITS, Evaluator, is_contiguous, offset_of
from tilewright.dsl.cuda.grid import GlobalTensor
from tilewright.dsl.cuda.ir import WARP, Registers, let, unravel, when
from tilewright.dsl.cuda.program import CudaProgram
from tilewright.dsl.expr import (
    Expr,
    Tensor,
    Var,
    as_read,
    cast,
    constant_of,
    element,
    find,
    index,
    inline,
    is_reduction,
    map_reads,
    simplify,
    substitute,
    type_of,
    variables,
)
from tilewright.dsl.expr.reductions import extents_of
from tilewright.dsl.patterns.contraction import Axes, factors_of
from tilewright.problems.problem import Problem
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
    if len(types) < 2 or not all(type.is_integer for type in types) or type_of(node) == "int32":
        return node, []
    depth = extents_of(node)
    left, right = factors_of(inline(node.source[0]), Axes(depth), problem)
    scales = [scale for scale in (left.scale, right.scale) if scale is not None]
    if not (left.is_integer and right.is_integer) or any(
        variables(s) & depth.keys() for s in scales
    ):
        return node, []
    return te.sum(left.unscaled() * right.unscaled(), axis=list(node.axis)), scales


def scaled(total: Expr, *scales: Expr | None) -> Expr:
    for scale in scales:
        total = total if scale is None else cast(total, "float32") * scale
    return total


def expanded(program: CudaProgram, value: Expr) -> Expr:
    """An expression over stored tensors alone. Reductions, of one value each, are unrolled."""

    def unrolled(tensor: Tensor, at: list[Expr]) -> Expr | None:
        if not is_reduction(tensor) or tensor in program.places:
            return None
        node, scales = exactly(program.problem, element(tensor, at))
        combiner, extents = node.combiner, extents_of(node)
        term, total = expanded(program, terms_of(node)[0]), combiner.identity_element[0]
        for point in product(*map(range, extents.values())):
            each = substitute(term, dict(zip(extents, map(index, point), strict=True)))
            combined = tirx.Let(combiner.rhs[0], each, combiner.result[0])
            total = tirx.Let(combiner.lhs[0], total, combined)
        return scaled(total, *scales)

    return map_reads(inline(value, lambda t: is_reduction(t) or t in program.places), unrolled)


def largest_read(
    place: Callable[[Tensor], GlobalTensor], node: Expr
) -> tuple[TensorSpec, list[Expr]] | None:
    reads = (read for call in find(node, ir.Call) if (read := as_read(call)))
    located = [(place(tensor).spec, at) for tensor, at in reads]
    return max(located, key=lambda each: each[0].nbytes, default=None)


def first_step(place: Callable[[Tensor], GlobalTensor], node: Expr, var: Var) -> int:
    """How far the first step along an axis moves in the largest tensor read; 0 if not known."""
    if (main := largest_read(place, node)) is None:
        return 0
    offset = offset_of(*main)
    origin = dict.fromkeys(variables(offset), index(0))
    moved = substitute(offset, origin | {var: index(1)}) - substitute(offset, origin)
    return abs(constant_of(simplify(moved)) or 0)


def widest(program: CudaProgram, node: Expr, *also: TensorSpec) -> int:
    """How many lanes fill a vector of the largest tensor that an expression reads."""
    specs = [*(largest_read(program.place, node) or ())[:1], *also]
    largest = max(specs, key=lambda spec: spec.nbytes, default=None)
    return VECTOR_BITS // max(8, largest.type.bits) if largest else 1


class GridReduction:
    """A `Reduce`, walked in `steps` vectors of `lanes` along whichever axis is contiguous."""

    def __init__(self, program: CudaProgram, node: Expr) -> None:
        node, self.scales = exactly(program.problem, node)
        self._program, self.combiner = program, node.combiner
        self.terms = [expanded(program, term) for term in terms_of(node)]
        main, extents = largest_read(program.place, self.terms[0]), extents_of(node)
        order = [list(extents)[i] for i in self.in_memory_order(list(extents))]
        self._extents = {var: extents[var] for var in sorted(order, key=lambda v: extents[v] > 1)}
        self._along = list(self._extents)[-1]
        self.lanes = gcd(extents[self._along], widest(program, self.terms[0]))
        while self.lanes > 1 and not (main and is_contiguous(*main, self._along, self.lanes)):
            self.lanes //= 2
        self._extents[self._along] //= self.lanes
        self.steps = prod(self._extents.values())

    def in_memory_order(self, axes: Sequence[Var]) -> list[int]:
        """Positions of the axes, from the one that moves furthest in the largest tensor read."""
        return sorted(range(len(axes)), key=lambda i: -(self._stride(axes[i]) or 1 << 62))

    def team_size(self, count: int, threads: int) -> int:
        """Enough threads for each of `count` results to fill the GPU and, where the terms lie
        side by side, to read whole cache lines."""
        filling = self._program.machine.threads * _THREADS_PER_PROCESSOR // count
        least = _THREADS_PER_LINE if self._stride(self._along) == 1 else 1
        return 1 << max(min(max(filling, least), self.steps // 2, threads), 1).bit_length() - 1

    def load(
        self, evaluate: Evaluator, known: dict[Expr, Expr], step: Expr
    ) -> list[dict[Expr, Expr]]:
        *outer, inner = unravel(step, list(self._extents.values()))
        values = zip(self._extents, [*outer, inner * self.lanes], strict=True)
        known = known | {var: let(i) for var, i in values}
        return evaluate.lanes(self.terms[0], known, self._along, self.lanes)

    def _stride(self, var: Var) -> int:
        return first_step(self._program.place, self.terms[0], var)


class Totals:
    """A thread's running results of a reduction."""

    def __init__(self, evaluate: Evaluator, combiner: Any) -> None:
        self._evaluate, self._combiner = evaluate, combiner
        self.identities = [evaluate(identity, {}) for identity in combiner.identity_element]
        self._totals = [Registers.of([identity]) for identity in self.identities]

    @property
    def values(self) -> list[Expr]:
        return [total[0] for total in self._totals]

    def add(self, terms: Sequence[Expr]) -> None:
        combiner = self._combiner
        operands = zip(
            [*combiner.lhs, *combiner.rhs], [*self.values, *map(let, terms)], strict=True
        )
        known = dict(operands)
        self._set([let(self._evaluate(result, known)) for result in combiner.result])

    def share(self, team: int) -> None:
        """Combine the totals of a team, a power of two, leaving the same result in each thread."""
        grid = self._evaluate.grid
        self._butterfly(min(team, WARP))
        if (warps := team // WARP) > 1:
            slots = [(grid.shared(8 * grid.threads // WARP), total) for total in self._totals]
            with when(grid.lane == 0):
                for slot, total in slots:
                    text = f"st.shared.b{total.type[-2:]} [%0], %1"
                    ptx.run(text, slot + 8 * grid.warp, total[0])
            ptx.sync_block()
            other = grid.warp // warps * warps + grid.lane % warps
            for slot, total in slots:
                text = f"ld.shared.b{total.type[-2:]} %0, [%1]"
                ptx.run(text, slot + 8 * other, writes=[total[0]])
            self._butterfly(warps)
        if team > 1:  # A combiner need not round alike with its operands swapped.
            self._set([ptx.shuffle(x, grid.lane // team * team, "idx") for x in self.values])

    def _butterfly(self, lanes: int) -> None:
        for bit in range(lanes.bit_length() - 1):
            self.add([ptx.shuffle(value, 1 << bit) for value in self.values])

    def _set(self, values: Sequence[Expr]) -> None:
        for total, value in zip(self._totals, values, strict=True):
            total[0] = value
