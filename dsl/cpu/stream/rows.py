"""A declaration as rows: reductions that all run along the same dimensions, and what reads them.

    peak, total, norm       statistics: one value for each row
    powers                  a whole row, kept because it is costly and read twice
    result                  dst

Each statistic keeps the rank of dst, so a row is the box of elements that one of them covers.
"""

from collections.abc import Sequence

from tvm import ir, tirx

from tilewright.dsl.cpu.dims import Axis
from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.stages import Stage, Stages
from tilewright.dsl.cpu.stream.passes import main_offset
from tilewright.dsl.cpu.stream.sweep import VectorConfig
from tilewright.dsl.cpu.stream.walk import LoopNest, Walk, shared_out, tidied, variables_for
from tilewright.dsl.expr import (
    TRANSCENDENTALS,
    Expr,
    Stmt,
    Tensor,
    as_read,
    called,
    element,
    find,
    index,
    inline,
    is_reduction,
    map_reads,
    operations_in,
    shape_of,
    stride_of,
    substitute,
    variables,
)
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.expr.reductions import extents_of, reducer_of
from tilewright.problems.errors import UnsupportedError


def _is_costly(tensor: Tensor) -> bool:
    return any(called(call) in TRANSCENDENTALS for call in find(tensor.op.body[0], ir.Call))


class _Frame:
    """The variables `rows` and `along`, and each tensor that is kept, in terms of them."""

    def __init__(self, declaration: Declaration, keep_rows: bool) -> None:
        tensors, (dst, *_) = declaration.tensors(), declaration.outputs.values()
        first = next(filter(is_reduction, tensors))
        self.shape = shape_of(first)
        self.rows = variables_for(self.shape)
        self.along = variables_for([n for n in extents_of(first.op.body[0]).values() if n > 1])
        boxes = [size // n for n, size in zip(self.shape, shape_of(dst), strict=True) if size != n]
        if boxes and boxes != list(self.along.values()):
            raise UnsupportedError(f"{first.name} does not run along whole rows")
        steps = iter(self.along)
        self.at = [
            row if size == count else row * (size // count) + next(steps)
            for (row, count), size in zip(self.rows.items(), shape_of(dst), strict=True)
        ]

        def is_kept(tensor: Tensor) -> bool:
            if shape_of(tensor) == self.shape:
                return as_read(tensor.op.body[0]) is None
            readers = sum(tensor in list(other.op.input_tensors) for other in tensors)
            return keep_rows and readers > 1 and _is_costly(tensor)

        inner = (t for t in tensors if t not in declaration.outputs.values())
        self.names = {t: tirx.Var(t.name, str(t.dtype)) for t in inner if is_kept(t)}

    def place(self, tensor: Tensor) -> list[Expr]:
        return list(self.rows) if shape_of(tensor) == self.shape else self.at

    def definition(self, tensor: Tensor, at: Sequence[Expr]) -> Expr:
        """Its element, or a reduction's term, with a name for each kept tensor that it reads."""
        value, extents = element(tensor, at), {**self.rows, **self.along}
        if is_reduction(tensor):
            over = {var: size for var, size in extents_of(value).items() if size > 1}
            if list(over.values()) != list(self.along.values()):
                raise UnsupportedError(f"{tensor.name} does not run along the same rows")
            moved = dict.fromkeys(extents_of(value), index(0)) | dict(
                zip(over, self.along, strict=True)
            )
            value = substitute(value.source[0], moved)

        def named(source: Tensor, at: list[Expr]) -> Expr | None:
            if source not in self.names:
                return None
            gaps = tidied([a - b for a, b in zip(at, self.place(source), strict=True)], extents)
            if any(getattr(gap, "value", None) != 0 for gap in gaps):
                raise UnsupportedError(f"{tensor.name} reads {source.name} outside its own row")
            return self.names[source]

        return map_reads(inline(value, self.names.__contains__), named)

    def saved(self, memory: Memory, name: str, tensor: Tensor) -> Stmt:
        """The store of an output that has one element for each row."""
        rows = (var for var, size in self.rows.items() if size > 1)
        at = [next(rows) if size > 1 else index(0) for size in shape_of(tensor)]
        return memory.store(name, at, self.definition(tensor, at))


class RowStages:
    """The `stages`, ending in the first output, over tiles of `row`s and the axes `along` one.

    If rows lie `side_by_side` in memory, lanes run across them, and otherwise along each.
    """

    def __init__(
        self,
        declaration: Declaration,
        memory: Memory,
        pace: VectorConfig,
        tile: int,
        keep_rows: bool,
    ) -> None:
        frame = _Frame(declaration, keep_rows)
        (output, dst), *others = declaration.outputs.items()
        values = [frame.definition(tensor, frame.place(tensor)) for tensor in frame.names]
        saved = [frame.saved(memory, *other) for other in others]
        store = memory.store(output, frame.at, frame.definition(dst, frame.at))
        nodes = memory.resolve([store, *values, *saved])
        guide = main_offset(memory, values[0], frame.rows | frame.along)
        walk = Walk.of(guide, nodes, frame.rows, frame.along)
        store, *rest = walk.nodes
        values, saved = rest[: len(values)], rest[len(values) :]

        across = walk.outer[-1]
        self.side_by_side = across is walk.dims[-1]
        tiles = {across: min(tile, across.bound)}
        self.loops = LoopNest(shared_out(walk.outer, pace.threads, tiles), tiles)
        self.tile = self.loops.steps[across]
        self.row = self.tile.within("row")
        self.along = [dim.whole() for dim in walk.inner]
        self.nest = Stages(memory)
        self.stages: list[Stage] = []
        self.costs: dict[Stage, int] = {}
        made: dict[Expr, Expr] = {}
        for (tensor, name), value in zip(frame.names.items(), values, strict=True):
            term, axes = substitute(value, made), self._axes(shape_of(tensor) != frame.shape)
            if is_reduction(tensor):
                reducer = reducer_of(tensor.op.body[0])
                stage = self.nest.reduction(
                    tensor.name, self._axes(True), self.along, term, reducer
                )
            else:
                copies = [substitute(s, {name: term}) for s in saved if name in variables(s)]
                stage = self.nest.stage(tensor.name, axes, term, also=copies)
            made[name], self.costs[stage] = stage(), operations_in(term)
            self.stages.append(stage)
        axes = self._axes(shape_of(dst) != frame.shape)
        self.stages.append(self.nest.output("result", axes, substitute(store, made)))
        self.costs[self.stages[-1]] = operations_in(store.value)
        self._streams = [*find(list(values), ir.TensorLoad), store.buffer[store.indices[0]]]

    def _axes(self, whole_row: bool) -> list[Axis]:
        along = self.along if whole_row else []
        within = [*along, self.row] if self.side_by_side else [self.row, *along]
        return [*self.loops.axes, *within]

    def next_tile(self) -> list[Expr]:
        """The elements of src and dst that the next tile has at the current position."""
        row, inner = self.row.dim.index, self._axes(True)[-1].dim.index
        streams = {
            load.source: substitute(load, {row: row + self.tile.unit})
            for load in self._streams
            if stride_of(load.indices[0], inner) == 1 and row in variables(load)
        }
        return list(streams.values())
