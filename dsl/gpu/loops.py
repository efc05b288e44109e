"""What a GPU schedule is given: a declaration, and the steps that make launches of it."""

from collections.abc import Sequence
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
    read,
    shape_of,
    substitute,
    unflatten,
    variables,
)
from tilewright.dsl.expr.declaration import summed
from tilewright.dsl.gpu.builder import STORED, Builder, G
from tilewright.dsl.gpu.evaluate import is_contiguous
from tilewright.dsl.gpu.grid import GlobalTensor
from tilewright.dsl.gpu.heads import Heads
from tilewright.dsl.gpu.reductions import GridReduction, ThreadReduction, expanded, scaled, widest
from tilewright.dsl.gpu.statements import bind, loop, when
from tilewright.dsl.patterns.attention import Attention
from tilewright.dsl.patterns.contraction import Axes, Contraction, Factor
from tilewright.dsl.patterns.gated import gated
from tilewright.dsl.patterns.grouped import GroupedContraction
from tilewright.dsl.patterns.matching import require
from tilewright.dsl.patterns.weight_gradient import weight_gradient
from tilewright.problems.tensor import Layout, TensorSpec


def _axes_of(tensor: Tensor) -> list[Var]:
    """A new index variable for each dimension of a tensor."""
    return [tirx.Var(f"i{d}", INDEX) for d in range(tensor.ndim)]


class Loops(Builder[G]):
    def contraction(self, grouped: bool = False) -> Contraction:
        """The declaration as an epilogue over a sum of products, `op.a` times `op.b`.

        If `grouped`, it is that of a grouped matmul, and the batch index is the group. Of the
        gradients of a layer's weights and bias, it is the first.
        """
        if "diff_wei" in self.declaration.outputs:
            return weight_gradient(self.declaration)
        return (GroupedContraction if grouped else Contraction).of(self.declaration)

    def gated(self, grouped: bool = False) -> tuple[Contraction, Contraction | None]:
        """The `contraction` and, under a gate post-op, the second product of the same A. The
        epilogue of the first then reads the `total` of the second."""
        if "gate" not in self.problem.inputs:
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

    def store_values(self, tensor: Tensor, threads: int = 256) -> None:
        """Add a launch that computes a tensor into scratch memory, for later ones to read."""
        place = self.allocate(TensorSpec.plain(shape_of(tensor), STORED[str(tensor.dtype)]))
        self.store_elements(tensor, place, threads)
        self.places[tensor] = place

    def store_reduction(self, tensor: Tensor, threads: int = 256) -> None:
        """Add a launch that computes a reduction into scratch memory, for later ones to read.

        for each element, with a team of threads:
            each thread combines every n-th vector of terms, and the team combines those
        """
        if tensor in self.places:
            return
        shape, at = shape_of(tensor), _axes_of(tensor)
        reduction = GridReduction(self, element(tensor, at))
        order = reduction.in_memory_order(at)
        results = [tensor.op.output(i) for i in range(tensor.op.num_outputs)]
        for result in results:
            spec = TensorSpec(shape, STORED[str(result.dtype)], Layout.dense(shape, order))
            self.places[result] = self.allocate(spec)
        if not (count := prod(shape)):
            return
        axes = Axes({at[d]: shape[d] for d in order})
        for team in reduction.team_sizes(count, threads):
            self._reduce(reduction, results, axes, team, threads)

    def _reduce(
        self,
        reduction: GridReduction,
        results: Sequence[Tensor],
        axes: Axes,
        team: int,
        threads: int,
    ) -> None:
        count = axes.size
        with self.launch(-(-count * team // threads), threads) as grid:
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
