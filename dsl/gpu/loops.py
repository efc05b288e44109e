"""What a GPU schedule is given: a declaration, and the steps that make launches of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod

from tvm import tirx

from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Tensor,
    Var,
    all_of,
    cast,
    element,
    guarded,
    inline,
    is_argument,
    is_reduction,
    read,
    reads_in,
    shape_of,
    size_variables,
    substitute,
    unflatten,
    variables,
)
from tilewright.dsl.expr.declaration import Declaration, ordered, summed
from tilewright.dsl.expr.recurrences import Scan, is_scan
from tilewright.dsl.gpu.builder import STORED, Builder, G
from tilewright.dsl.gpu.evaluate import is_contiguous
from tilewright.dsl.gpu.grid import GlobalTensor
from tilewright.dsl.gpu.heads import Heads
from tilewright.dsl.gpu.lines import lanes_of_lines, launch_lines
from tilewright.dsl.gpu.reductions import GridReduction, ThreadReduction, expanded, scaled, widest
from tilewright.dsl.gpu.scatter import scatter, scatter_sum
from tilewright.dsl.gpu.statements import bind, loop, when
from tilewright.dsl.patterns.attention import Attention
from tilewright.dsl.patterns.contraction import Axes, Contraction, Factor
from tilewright.dsl.patterns.embedded import EmbeddedContraction
from tilewright.dsl.patterns.gated import gated
from tilewright.dsl.patterns.grouped import GroupedContraction
from tilewright.dsl.patterns.lines import Lines, Results
from tilewright.dsl.patterns.matching import require
from tilewright.dsl.patterns.prefix import in_chunks, over_chunks
from tilewright.dsl.patterns.scatter_sum import ScatterSum
from tilewright.dsl.patterns.weight_gradient import weight_gradient
from tilewright.problems.sizes import factor, typical
from tilewright.problems.tensor import Layout, TensorSpec

_FULL_BLOCK = 256
_LONG_SCAN, _CHUNKS = 16384, range(2048, 1023, -4)


def is_constant(op: Contraction, value: Expr) -> bool:
    """Whether an expression reads only arguments that are bound once, as weights are."""
    return all(tensor.name in op.problem.constants for tensor, _ in reads_in(value))


def _axes_of(tensor: Tensor) -> list[Var]:
    """A new index variable for each dimension of a tensor."""
    return [tirx.Var(f"i{d}", INDEX) for d in range(tensor.ndim)]


class Loops(Builder[G]):
    """Make launches of the `declaration`, on any GPU. They run in the order of their making."""

    _embedded: Contraction | None = None

    @contextmanager
    def embedded(self) -> Iterator[None]:
        """Within, `contraction` is the one sum of products of an operator that has other work too.

        launches for the reductions that the product reads; those of constants run when binding
        the body of the `with`, whose epilogue is fused if each result reads only its own sum
        otherwise, launches from the stored sums to the outputs
        """
        whole, product = self.declaration, EmbeddedContraction(self.declaration)
        self._embedded, total = product.contraction(self._prepared), product.total
        if not product.fused:
            self.places[total] = self.places[total.name] = self.reserve(total)
        self.declaration = whole.only()
        yield
        self.declaration, self._embedded = whole, None
        for name, tensor in () if product.fused else whole.outputs.items():
            self._store_reductions(tensor)
            self.store_elements(tensor, self.place(name), vectors=2)

    def _prepared(self, value: Expr, uses: int, leave: Sequence[Tensor]) -> Expr:
        for tensor, _ in reads_in(value := inline(value)):
            if not is_argument(tensor) and tensor not in leave:
                self._store_reductions(tensor)
                self.places[tensor.name] = self.places[tensor]
        return value

    def _store_reductions(self, result: Tensor) -> None:
        """All that a tensor needs, and itself if it is one."""
        fixed: list[Tensor] = []
        for tensor in ordered([result]):
            sources = tensor.op.input_tensors
            bound = all(each in fixed or each.name in self.problem.constants for each in sources)
            if bound and not size_variables([*tensor.shape, *tensor.op.body]):
                fixed.append(tensor)
            if is_reduction(tensor):
                self.store_reduction(tensor, packing=tensor in fixed)

    def contraction(self, grouped: bool = False) -> Contraction:
        """The declaration as an epilogue over a sum of products, `op.a` times `op.b`.

        If `grouped`, it is that of a grouped matmul, and the batch index is the group. Of the
        gradients of a layer's weights and bias, it is the first.
        """
        if self._embedded:
            return self._embedded
        if "diff_wei" in self.declaration.outputs:
            return weight_gradient(self.declaration)
        return (GroupedContraction if grouped else Contraction).of(self.declaration)

    def gated(self, grouped: bool = False) -> tuple[Contraction, Contraction | None]:
        """The `contraction` and, under a gate post-op, the second product of the same A. The
        epilogue of the first then reads the `total` of the second."""
        if self._embedded or "gate" not in self.problem.inputs:
            return self.contraction(grouped), None
        return gated(self.declaration, GroupedContraction if grouped else Contraction)

    def attention(self, packed: bool = False) -> Heads:
        """The declaration as two contractions around a softmax.

        If `packed`, the heads that share keys count as rows, and otherwise as batch.
        """
        return Heads.of(Attention.of(self.declaration), packed)

    def hoist_scales(self, op: Contraction, sum_type: str = "float32") -> Contraction:
        """Move zero points, and the scales that stay the same along K, into the epilogue.

            sum((a - x) * s * (b - y))    ->  (sum(a * b) - y * sum(a) - x * sum(b) + K * x * y) * s

        A launch of its own takes each sum of one operand. The main sum has the `sum_type`.
        """
        (x, y), total = (op.a.zero, op.b.zero), tirx.Var("total", sum_type)
        require(not op.run_of(x, y), "zero points stay the same along K")
        value = total if y is None else total - y * self._operand_sum(op, op.a, op.m)
        value = value if x is None else value - x * self._operand_sum(op, op.b, op.n)
        value = value if x is None or y is None else value + x * y * op.k.size
        value = scaled(value, *(f.scale for f in (op.a, op.b) if not op.run_of(f.scale)))
        a, b = (
            replace(f, zero=None, scale=f.scale if op.run_of(f.scale) else None)
            for f in (op.a, op.b)
        )
        return replace(op, a=a, b=b, total=total, epilogue=op.finish(value))

    def store_elements(
        self,
        tensor: Tensor,
        place: GlobalTensor,
        threads: int = 256,
        vectors: int = 1,
        packing: bool = False,
    ) -> None:
        """Add a launch that computes a tensor into a place, such as `loops.place("dst")`.

            for each thread, and each of its `vectors` of up to 16 bytes:  place[i] = tensor[i]

        Whatever it reads that is not stored is inlined, and reductions among that are unrolled. The
        padding of a blocked layout gets zeros. `packing` is as for `launch`.
        """
        spec, at = place.spec, _axes_of(tensor)
        self._store_sources(tensor, is_scan)
        value, order = expanded(self, tensor(*at)), list(spec.order)
        padded = [count * spec.layout.block(d) for d, count in enumerate(spec.outer_shape)]
        if spec.layout.blocks:
            order.append(order.pop(order.index(spec.layout.blocks[-1][0])))
            inside = all_of(at[d] < n for d, n in enumerate(spec.shape) if n != padded[d])
            value = guarded(inside, value)
        order.sort(key=lambda d: padded[d] not in (0, 1))
        axes = Axes({at[d]: padded[d] for d in order})
        for lanes in self.vector_widths(padded[order[-1]], widest(self, value, spec)):
            self._store(value, self.as_known(place), at, axes, lanes, threads, vectors, packing)

    def _store(
        self,
        value: Expr,
        place: GlobalTensor,
        at: Sequence[Var],
        axes: Axes,
        lanes: int,
        threads: int,
        vectors: int,
        packing: bool,
    ) -> None:
        (*_, var), sizes = axes.extents, list(axes.extents.values())
        while lanes > 1 and not is_contiguous(place.spec, at, var, lanes):
            lanes //= 2
        sizes[-1] //= lanes
        count = prod(sizes)
        if not count:
            return
        with self.launch(-(-count // (threads * vectors)), threads, packing=packing) as grid:
            evaluate = grid.evaluate
            first = cast(grid.block, evaluate.index_type) * (threads * vectors) + grid.thread
            loaded = []
            for vector in range(vectors):  # All loads come first, to be in flight together.
                position = first + vector * threads
                *outer, inner = unflatten(tirx.min(position, count - 1), sizes)
                known = dict(zip(axes.extents, map(bind, [*outer, inner * lanes]), strict=True))
                loaded.append((position, evaluate.lanes(value, known, var, lanes)))
            for position, each in loaded:
                with when(position < count):
                    values = [bind(evaluate(value, known)) for known in each]
                    evaluate.store(place, bind(evaluate.offset(place, at, each[0])), values)

    def scatter(self) -> None:
        """Add a launch for the declaration's `scatters`, if any, after those for their tables.

        for each new row, with a warp:  cache[where the tables put it] = row
        """
        scatter(self)

    def lines(self, threads: int = 1024, vectors: int = 4, along: bool | None = None) -> None:
        """Compute the outputs a line at a time, with scans and reductions in registers.

        This is `lines` of a CPU's loops, with threads for lanes. At most so many `threads` share a
        line, and each takes up to `vectors` adjacent elements at a time.
        """
        self._lines(dict(self.declaration.outputs.items()), threads, vectors, along, False)

    def _lines(
        self, results: Results, threads: int, vectors: int, along: bool | None, packing: bool
    ) -> None:
        for tensor in Declaration(self.problem, {t.name: t for t in results.values()}).tensors():
            is_new = is_scan(tensor) and tensor not in self.places
            if is_new and (chunked := self._in_chunks_if_long(tensor, packing)):
                if self._write_from_chunks(results, tensor, *chunked):
                    return
                self._store_chunks(tensor, *chunked, packing)
        if any(target in self.places for target in results if not isinstance(target, str)):
            return
        op = Lines(results, self.places.__contains__)
        count = typical(op.count)
        is_starved = count < self.machine.threads * _FULL_BLOCK and op.work > count * _FULL_BLOCK
        # Where lanes lie along the lines, a team shares each as it would in a pass.
        is_starved = is_starved and lanes_of_lines(self, op, along) is not None
        if all(isinstance(name, str) for name in results) and not op.needs_lines(is_starved):
            self._store_results(results)
            return
        for tensor in op.before:
            self._store_sources(tensor, is_reduction, packing)
        for tensor in op.scratch:
            if tensor not in self.places:
                self.places[tensor] = self.reserve(tensor, packing)
        launch_lines(self, op, threads, vectors, along, packing)
        self._store_results(op.later)

    def _in_chunks_if_long(self, scan: Tensor, packing: bool) -> tuple[int, Tensor] | None:
        """The axis of a scan of a few long lines, and that scan in chunks that blocks can share.
        A launch stores their totals. Their size divides the axis, if one near the usual does."""
        shape, axis = shape_of(scan), Scan.of(scan, _axes_of(scan)).axis
        length = typical(shape[axis])
        is_long = length >= _LONG_SCAN and typical(prod(shape)) < length * self.machine.threads
        size = next((n for n in _CHUNKS if factor(shape[axis]) % n == 0), _CHUNKS[0])
        if not (parts := is_long and in_chunks(scan, size)):
            return None
        self._lines({each: each for each in parts[0]}, _FULL_BLOCK, 4, None, packing)
        return axis, parts[1]

    def _write_from_chunks(self, results: Results, scan: Tensor, axis: int, chunks: Tensor) -> bool:
        """Whether the launch that finishes the chunks could write the one output too."""
        (name, result), *others = results.items()
        if others or not isinstance(name, str):
            return False
        place, cut = self.place(name), over_chunks(result, scan, axis, chunks)
        if cut is None or place.spec.layout != Layout.dense(shape_of(result)):
            return False
        spec, key = TensorSpec.plain(shape_of(cut), place.spec.type), f"{name} in chunks"
        self.places[key] = replace(place, spec=spec)
        self._lines({key: cut}, _FULL_BLOCK, 4, None, False)
        return True

    def _store_chunks(self, scan: Tensor, axis: int, chunks: Tensor, packing: bool) -> None:
        self.store_reduction(chunks, packing=packing)
        place, padded = self.places[chunks], list(shape_of(chunks))
        padded[axis : axis + 2] = [padded[axis] * padded[axis + 1]]
        spec = TensorSpec(shape_of(scan), place.spec.type, Layout.dense(tuple(padded)))
        self.places[scan] = replace(place, spec=spec)

    def _store_results(self, results: Results) -> None:
        for name, tensor in results.items():
            self._store_sources(tensor, is_reduction)
            self.store_elements(tensor, self.place(name))

    def _store_sources(
        self, tensor: Tensor, wanted: Callable[[Tensor], bool], packing: bool = False
    ) -> None:
        """Store those that are `wanted` of a tensor and what it is computed from."""
        if is_argument(tensor) or tensor in self.places:
            return
        is_stored = wanted(tensor)
        for source in () if is_stored and is_scan(tensor) else tensor.op.input_tensors:
            self._store_sources(source, is_reduction if is_stored else wanted, packing)
        if is_stored:
            self.store_reduction(tensor, packing=packing)

    def store_values(self, tensor: Tensor, threads: int = 256) -> None:
        """Add a launch that computes a tensor into scratch memory, for later ones to read."""
        place = self.allocate(TensorSpec.plain(shape_of(tensor), STORED[str(tensor.dtype)]))
        self.store_elements(tensor, place, threads)
        self.places[tensor] = place

    def store_reduction(self, tensor: Tensor, threads: int = 256, packing: bool = False) -> None:
        """Add a launch that computes a reduction into scratch memory, for later ones to read.

            for each element, with a team of threads:
                each thread combines every n-th vector of terms, and the team combines those

        With `packing`, which is as for `launch`, the result lies among the packed weights.
        """
        if tensor in self.places:
            return
        if is_scan(tensor):
            values = map(tensor.op.output, range(tensor.op.num_outputs))
            self._lines({each: each for each in values}, threads, 4, None, packing)
            return
        if op := ScatterSum.of(tensor):
            scatter_sum(self, tensor, op, threads, packing)
            return
        shape, at = shape_of(tensor), _axes_of(tensor)
        reduction = GridReduction(self, element(tensor, at))
        order = reduction.in_memory_order(at)
        results = [tensor.op.output(i) for i in range(tensor.op.num_outputs)]
        for result in results:
            spec = TensorSpec(shape, STORED[str(result.dtype)], Layout.dense(shape, order))
            self.places[result] = self.allocate(spec, packing)
        if not (count := prod(shape)):
            return
        axes = Axes({at[d]: shape[d] for d in order})
        for team in reduction.team_sizes(count, threads):
            self._reduce(reduction, results, axes, team, threads, packing)

    def _reduce(
        self,
        reduction: GridReduction,
        results: Sequence[Tensor],
        axes: Axes,
        team: int,
        threads: int,
        packing: bool,
    ) -> None:
        count = axes.size
        with self.launch(-(-count * team // threads), threads, packing=packing) as grid:
            evaluate = grid.evaluate
            position = (
                cast(grid.block, evaluate.index_type) * (threads // team) + grid.thread // team
            )
            index = unflatten(tirx.min(position, count - 1), list(axes.extents.values()))
            known = dict(zip(axes.extents, map(bind, index), strict=True))
            totals = ThreadReduction(evaluate, reduction.combiner)
            with loop(
                cast(grid.thread % team, evaluate.index_type), reduction.steps, team, 4
            ) as step:
                for lane in reduction.load(evaluate, known, step):
                    totals.add([evaluate(term, lane) for term in reduction.terms])
            totals.all_reduce(team)
            with when(tirx.all(position < count, grid.thread % team == 0)):
                for result, total in zip(results, totals.values, strict=True):
                    value = scaled(total, *(evaluate(scale, known) for scale in reduction.scales))
                    evaluate.store(self.places[result], position, [value])

    def _operand_sum(self, op: Contraction, factor: Factor, outer: Axes) -> Expr:
        axes = {**op.batch.extents, **outer.extents}
        if isinstance(op, GroupedContraction):  # A's sums are the same for every group.
            axes = {var: n for var, n in axes.items() if var in variables(factor.quantized)}

        def term(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
            values = zip([*axes, *op.k.extents], [*at[1:], *k], strict=True)
            return substitute(guarded(factor.inside, factor.quantized), dict(values))

        sums = summed((1, *axes.values()), list(op.k.extents.values()), term, "operand_sums")
        self.store_reduction(sums)
        return read(sums, 0, *axes)
