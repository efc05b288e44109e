"""Split-K through device memory, for more parts than a cluster has blocks."""

from dataclasses import replace

from tilewright.dsl.expr import Expr, all_of, cast, stride_of, type_of, unflatten, variable
from tilewright.dsl.gpu.builder import Builder, G
from tilewright.dsl.gpu.evaluate import offset_of
from tilewright.dsl.gpu.statements import Registers, bind, least, loop, when
from tilewright.dsl.gpu.tiles import TileOrigin
from tilewright.dsl.patterns.contraction import Axes, Contraction
from tilewright.problems.dtypes import DType
from tilewright.problems.tensor import TensorSpec

_THREADS, _LOADS_IN_FLIGHT, _GATHERED = 128, 48, 8


class PartialSums:
    """Scratch memory for a contraction's sums over each of so many `parts` of K.

        first launch:   partial[part, row, column] = the sum over that part of K
        reduce():       dst[row, column] = epilogue(the sum over the parts of partial)

    `op` is the contraction with that scratch for its output, to give to an `Epilogue`. Even one
    part pays if the output's elements lie in another order than the rows and columns.
    """

    def __init__(self, loops: Builder[G], op: Contraction, parts: int) -> None:
        self._loops, self._whole, self._parts = loops, op, parts
        batch, name = Axes({variable("part"): parts, **op.batch.extents}), f"{op.output} in parts"
        type = DType.S32 if type_of(op.total) == "int32" else DType.F32
        self._place = loops.allocate(TensorSpec.plain((batch.size, op.m.size, op.n.size), type))
        loops.places[name], at = self._place, [axes.flat() for axes in (batch, op.m, op.n)]
        self.op = replace(op, output=name, at=at, batch=batch, epilogue=op.total, where=None)

    def origin(self, at: TileOrigin, part: Expr) -> TileOrigin:
        """Where in the scratch memory that part of a tile's sums goes."""
        return replace(at, batch=at.batch + part * self._whole.batch.size)

    def reduce(self) -> None:
        """Add the launch that sums the parts, always in the same order, and stores the output."""
        op, type = self._whole, type_of(self._whole.total)
        if self._parts == 1:
            self._reorder()
            return
        count = op.batch.size * op.m.size * op.n.size
        with self._loops.launch(-(-count // _THREADS), _THREADS) as grid:
            position = bind(cast(grid.block, grid.evaluate.index_type) * _THREADS + grid.thread)
            total, partial = Registers(1, type, 0), grid.view(self._place, type)
            with when(position < count):
                with loop(0, self._parts, unroll=min(self._parts, _LOADS_IN_FLIGHT)) as part:
                    total[0] += partial[cast(part, grid.evaluate.index_type) * count + position]
                at = unflatten(position, [op.batch.size, op.m.size, op.n.size])
                grid.evaluate.store_output(op, at[0], at[1], at[2], total[0])

    def _reorder(self) -> None:
        """Neighbouring threads write neighbouring elements, and gather them through L1."""
        op, type, place = (
            self._whole,
            type_of(self._whole.total),
            self._loops.place(self._whole.output),
        )
        steps = {var: stride_of(offset_of(place.spec, op.at), var) or 0 for var in op.extents}
        axes = Axes({var: op.extents[var] for var in sorted(steps, key=lambda var: -steps[var])})
        source = offset_of(self._place.spec, [each.flat() for each in (op.batch, op.m, op.n)])
        with self._loops.launch(-(-axes.size // (_THREADS * _GATHERED)), _THREADS) as grid:
            evaluate, partial, loaded = grid.evaluate, grid.view(self._place, type), []
            first = cast(grid.block, evaluate.index_type) * (_THREADS * _GATHERED) + grid.thread
            for position in (first + i * _THREADS for i in range(_GATHERED)):
                known = {v: bind(i) for v, i in axes.at(least(position, axes.size - 1)).items()}
                loaded.append(
                    (position, known | {op.total: bind(partial[evaluate(source, known)])})
                )
            for position, known in loaded:
                exists = None if op.where is None else evaluate(op.where, known)
                with when(all_of([position < axes.size, exists])):
                    value = evaluate(op.epilogue, known)
                    evaluate.store(place, evaluate.offset(place, op.at, known), [value])
