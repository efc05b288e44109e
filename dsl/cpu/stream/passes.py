"""Any declaration as a series of passes over memory, each shared among all the threads.

Reductions, and tables much smaller than what reads them, are stored in shared scratch by parallel
regions of their own. Everything else is inlined.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

from tvm import tirx

from tilewright.dsl.cpu.memory import Buffer, Memory
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.regions import Loop
from tilewright.dsl.cpu.stages import Stages
from tilewright.dsl.cpu.stream.assignment import Assignment, VectorConfig, regions_for
from tilewright.dsl.cpu.stream.lines import region_for
from tilewright.dsl.cpu.stream.nest import LoopNest, Tiling, block_sizes
from tilewright.dsl.cpu.stream.scatter_sum import scatter_region
from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Tensor,
    as_read,
    cast,
    element,
    find,
    index,
    inline,
    is_argument,
    is_reduction,
    reads_in,
    shape_of,
    term_in,
    variables,
)
from tilewright.dsl.expr.indices import Extents, step_of, tidied, variables_for
from tilewright.dsl.expr.reductions import Reducer, extents_of, is_carried, reducer_of
from tilewright.dsl.patterns.lines import Lines, Results
from tilewright.dsl.patterns.scatter_sum import ScatterSum
from tilewright.problems.places import SHARED
from tilewright.problems.sizes import Size, generic, typical
from tilewright.problems.tensor import Layout, TensorSpec
from tilewright.targets.limits import MOST_COLUMNS, longest_sum
from tilewright.targets.sizes import ceil_div

TABLE_REUSE = 8
"""How often each element must be read for a table to be worth storing."""
PREFETCH = 16384
"""How many bytes ahead to ask for rows that are gathered, or that lie far apart."""
_LINES_PER_THREAD = 4
LEAST_TERMS = 32
"""A thread's share of a sum, below which partial results cost more than they save."""


def memory_order(spec: TensorSpec) -> list[int]:
    """A tensor's dimensions from outermost to innermost, a blocked one being where its block is."""
    innermost = spec.layout.blocks[-1][0] if spec.layout.blocks else None
    return sorted(spec.order, key=lambda dim: dim == innermost)


def main_offset(memory: Memory, value: Expr, extents: Extents) -> Expr:
    """Where a value reads the operand that moves with most of the loops; of those, the largest."""

    def weight(found: tuple[Tensor, list[Expr]]) -> tuple[int, int]:
        moving = {var for i in found[1] for var in variables(i)}
        return generic(prod(extents.get(v, 1) for v in moving)), generic(prod(shape_of(found[0])))

    reads = [(tensor, at) for tensor, at in reads_in(value) if tensor.name in memory.specs]
    if not reads:
        return sum(extents, index(0))
    tensor, at = max(reads, key=weight)
    return memory.offset(tensor.name, at)


class Passes:
    """The parallel regions so far, in `plans`."""

    def __init__(self, memory: Memory, config: VectorConfig) -> None:
        self.memory, self.config = memory, config
        self.plans: list[Plan | Loop] = []
        largest = max(memory.specs.values(), key=lambda spec: generic(prod(spec.shape)))
        self._order = memory_order(largest)

    def stores(self, outputs: Mapping[str, Tensor]) -> list[Plan | Loop]:
        assignments = []
        for name, tensor in outputs.items():
            extents = variables_for(shape_of(tensor))
            if size := prod(extents.values()):
                value = self.prepared(element(tensor, list(extents)), size)
                assignments.append(Assignment(name, list(extents), value, extents))
        self.plans += regions_for(self.memory, assignments, self.config)
        return self.plans

    def prepared(self, value: Expr, uses: int, leave: Sequence[Tensor] = ()) -> Expr:
        """A value that is computed `uses` times, over arguments and what passes have stored."""

        def is_stored(tensor: Tensor) -> bool:
            small = typical(prod(shape_of(tensor))) * TABLE_REUSE <= typical(uses)
            return is_reduction(tensor) or (small and not _is_view(tensor))

        value, tables = inline(value, is_stored), {}
        for tensor, _ in reads_in(value):
            if is_argument(tensor) or tensor.name in self.memory.specs or tensor in leave:
                continue
            if is_reduction(tensor):
                self._store_reduction(tensor)
            else:
                extents = variables_for(shape_of(tensor))
                definition = self.prepared(element(tensor, list(extents)), 0)
                tables[tensor] = Assignment(tensor.name, list(extents), definition, extents)
        # One table's reduction may have needed another table, which is then there already.
        tables = {t: table for t, table in tables.items() if t.name not in self.memory.specs}
        for tensor in tables:
            self._allocate(tensor)
        self.plans += regions_for(
            self.memory, list(tables.values()), replace(self.config, vectors=1)
        )
        return value

    def lines(self, results: Results, along: bool | None = None, prefetch: int = PREFETCH) -> None:
        """A region for the results that lie along the same lines, and passes for the rest."""
        op = Lines(results, lambda tensor: tensor.name in self.memory.specs)
        threads = self.config.threads_for(op.work)
        is_starved = threads > 1 and typical(op.count) < _LINES_PER_THREAD * threads
        if all(isinstance(name, str) for name in results) and not op.needs_lines(is_starved):
            self.stores({str(name): tensor for name, tensor in results.items()})
            return
        for tensor in op.before:
            self._store_reduction(tensor)
        for tensor in op.scratch:
            if tensor.name not in self.memory.specs:
                self.memory.allocate(tensor.name, shape_of(tensor), str(tensor.dtype))
        self.plans.append(region_for(self.memory, op, self.config, along, prefetch))
        self.stores({str(name): tensor for name, tensor in op.later.items()})

    def _store_reduction(self, tensor: Tensor) -> None:
        if tensor.name in self.memory.specs:
            return
        if is_carried(tensor):
            self.lines({each: each for each in map(tensor.op.output, range(tensor.op.num_outputs))})
        elif scatter := ScatterSum.of(tensor):
            self._scatter(tensor, scatter)
        else:
            extents = variables_for(shape_of(tensor))
            self._reduce(tensor, extents, element(tensor, list(extents)))

    def _scatter(self, tensor: Tensor, op: ScatterSum) -> None:
        uses, name = prod([*op.other.values(), *op.over.values()]), tensor.name
        op = replace(
            op, position=self.prepared(op.position, 0), value=self.prepared(op.value, uses)
        )
        self.memory.allocate(name, shape_of(tensor), str(tensor.dtype))
        at = variables_for(shape_of(tensor))
        zeros = Assignment(name, list(at), cast(0, str(tensor.dtype)), at)
        self.plans += regions_for(self.memory, [zeros], self.config)
        self.plans.append(scatter_region(self.memory, name, op, self.config))

    def _allocate(self, tensor: Tensor) -> None:
        shape, order = shape_of(tensor), self._order if len(self._order) == tensor.ndim else None
        self.memory.allocate(
            tensor.name, shape, str(tensor.dtype), SHARED, Layout.dense(shape, order)
        )

    def _reduce(self, tensor: Tensor, kept: Extents, reduction: Expr) -> None:
        summed = extents_of(reduction)
        term = self.prepared(term_in(reduction), prod(kept.values()) * prod(summed.values()))
        self._allocate(tensor)
        extents = {**kept, **summed}
        guide = tidied(main_offset(self.memory, term, extents), extents)
        place = self.memory.offset(tensor.name, list(kept))
        term, reducer = self.memory.resolve(term), reducer_of(reduction)
        self._combine(tensor.name, place, term, guide, kept, summed, reducer)

    def _combine(
        self,
        name: str,
        place: Expr,
        term: Expr,
        guide: Expr,
        kept: Extents,
        summed: Extents,
        reducer: Reducer,
        is_last: bool = False,
    ) -> None:
        """`name[place]` = the terms. Blocks of a long sum leave partial results to combine.

        If their number varies, that one further pass `is_last`, and adds them in float64.
        """
        terms, width = max(1, typical(prod(summed.values()))), self.config.width
        # A short run that lies within a kept dimension, as a group's channels do, is added last.
        late = {
            var: size
            for var, size in summed.items()
            if not isinstance(size, Size)
            and 1 < size < 4 * self.config.lanes <= terms // size
            and not is_last
            and step_of(guide, var) == 1
            and any(step_of(guide, other) == size for other in kept)
        }
        run = prod(late.values())
        slot = place * run + next(iter(late), 0)
        now = {var: size for var, size in summed.items() if var not in late}
        nest = LoopNest.of(guide, [term, slot], {**kept, **late}, now)
        last, threads = nest.dims[-1], self.config.threads_for(prod(kept.values()) * terms)
        longest = {} if last in nest.reduced else {last: MOST_COLUMNS}
        lanes = min(width, last.bound) if last in nest.reduced else 1
        most_terms = longest_sum(self.memory.problem, lanes)
        steps = {last: width}
        if nest.reduced:
            largest = max(nest.reduced, key=lambda dim: (dim.typical, dim.bound))
            longest[largest] = max(1, most_terms * largest.typical * run // terms)
            if terms // run < min(LEAST_TERMS * threads, most_terms):
                steps |= {dim: max(1, dim.typical) for dim in nest.reduced}
                steps[largest] = min(largest.bound, longest[largest])
            elif largest.varies and largest is not last:
                steps[largest] = min(2 * LEAST_TERMS, longest[largest])
        blocks = block_sizes(nest.kept if is_last else nest.dims, threads, steps, longest)
        if nest.reduced and all(blocks.get(dim) == 1 for dim in nest.reduced):  # It would not end.
            blocks[largest] = min(LEAST_TERMS, largest.bound, longest[largest])
        uncut = [dim for dim in nest.reduced if dim.varies and blocks.get(dim, 0) >= dim.bound]
        tiling = Tiling(
            {d: size for d, size in blocks.items() if d not in uncut}, reduced=nest.reduced
        )

        piece, pieces = index(0), 1
        for block in (tiling.blocks[dim] for dim in nest.reduced if dim in tiling.blocks):
            count = ceil_div(block.dim.length, block.unit)
            piece, pieces = piece * count + block.var, pieces * count
        size, target = prod(kept.values()) * run, self.memory.argument(name)
        if pieces * run != 1:
            target = self.memory.reserve(f"{name}_parts", [pieces * size], str(target.dtype))
        self._region(nest, tiling, target, piece * size + nest.nodes[1], reducer, threads)
        if pieces * run != 1:
            each, varies = tirx.Var("piece", INDEX), isinstance(pieces, Size)
            parts = each * size + slot
            is_float = str(target.dtype) == "float32"
            term = cast(target[parts], "float64") if varies and is_float else target[parts]
            self._combine(name, place, term, parts, kept, {each: pieces, **late}, reducer, varies)

    def _region(
        self,
        nest: LoopNest,
        tiling: Tiling,
        into: Buffer,
        slot: Expr,
        reducer: Reducer,
        threads: int,
    ) -> None:
        """Lanes run along the innermost dimension; if that is kept, its accumulators are in L1."""
        last, stages = nest.dims[-1], Stages(self.memory)
        columns = [] if last in nest.reduced else [tiling.steps[last]]
        outer = [*tiling.blocks.values(), *(tiling.steps[d] for d in nest.kept if d is not last)]
        over = [tiling.steps.get(dim) or dim.whole() for dim in nest.reduced]
        total = stages.reduction("total", [*outer, *over, *columns], over, nest.nodes[0], reducer)
        store = tirx.BufferStore(into, cast(total(), str(into.dtype)), [slot])
        result = stages.output("result", [*outer, *columns], store)
        plan = Plan(stages)
        plan.compute_at(total, result, outer[-1])
        plan.parallelize(result, tiling.blocks.values(), threads)
        plan.vectorize(total, total.axes[-1], self.config.width)
        if columns:
            plan.vectorize(result, columns[0], self.config.width)
        self.plans.append(plan)


def _is_view(tensor: Tensor) -> bool:
    """Whether it only renames the elements of an argument or of a reduction."""
    value = inline(tensor(*variables_for(shape_of(tensor))))
    return as_read(value) is not None and not find(value, tirx.FloorDiv)
