"""Assignments: loop nests that store every element of a tensor once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

import tvm_ffi
from tvm import ir, tirx

from tilewright.dsl.cpu.dims import Dim
from tilewright.dsl.cpu.memory import LINE, Memory
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stages
from tilewright.dsl.cpu.stream.nest import LoopNest, Tiling, block_sizes
from tilewright.dsl.cpu.transpose import Square
from tilewright.dsl.expr import (
    Expr,
    Load,
    Mutator,
    Store,
    Var,
    all_of,
    find,
    is_call,
    size_in,
    sized_stride_of,
    stride_of,
    substitute,
)
from tilewright.dsl.expr.indices import Extents, divisions, tidied
from tilewright.problems.sizes import Size, least, typical

LEAST_SHARE = 2048
"""Elements that are worth giving to a thread which is already awake."""
NARROW_STRIDE = 4
"""Elements up to this far apart are picked out of whole vectors, rather than transposed."""


@dataclass(frozen=True)
class VectorConfig:
    """`lanes` fill a register, and an inner loop takes `vectors` registers at a time.

    A thread takes at least a `share` of elements.
    """

    threads: int
    lanes: int
    vectors: int = 1
    share: int = LEAST_SHARE

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    def threads_for(self, elements: int) -> int:
        return max(1, min(self.threads, typical(elements) // self.share))


@dataclass(frozen=True)
class Assignment:
    """`name[at] = value`, for every value of the variables in `extents`, for `Loops.assign`.

    The name is that of an output, or of a tensor from `memory.allocate`.
    """

    name: str
    at: Sequence[Expr]
    value: Expr
    extents: Extents

    def pieces(self, memory: Memory) -> Iterator[tuple[Store, Extents]]:
        """Stores over boxes, cut wherever a choice changes or the whole blocks of a layout end."""
        if 0 in self.extents.values():
            return
        value = tidied(self.value, self.extents)
        store = tidied(memory.resolve(memory.store(self.name, self.at, value)), self.extents)
        cut = next(_cuts(store, self.extents), None)
        if cut is None:
            yield store, self.extents
            return
        var, place = cut
        for start, end in ((0, place), (place, self.extents[var])):
            value, *at = substitute([self.value, *self.at], {var: var + start})
            extents = {**self.extents, var: end - start}
            yield from Assignment(self.name, at, value, extents).pieces(memory)


def _cuts(store: Store, extents: Extents) -> Iterator[tuple[Var, int]]:
    for call in find(store, ir.Call):
        if is_call(call, "if_then_else") and isinstance(test := call.args[0], tirx.LT):
            for var in extents:
                past = size_in(tidied(test.b - test.a + var, extents)) or 0
                if all(part and least(part) >= 0 for part in (past, extents[var] - past)):
                    yield var, past
    for var, by in divisions(store, extents):
        if not isinstance(extents[var], Size) and extents[var] % by and by > 2:
            yield var, extents[var] // by * by


def regions_for(
    memory: Memory, assignments: Sequence[Assignment], config: VectorConfig
) -> list[Plan]:
    """One parallel region for independent assignments, or none if they are all empty."""
    stages = Stages(memory)
    pieces = [piece for assignment in assignments for piece in assignment.pieces(memory)]
    nests = [_nest_for(stages, f"result{i}", *piece, config) for i, piece in enumerate(pieces)]
    if not nests:
        return []
    plan = Plan(stages)
    for each in nests:
        each.place(plan)
    return [plan]


def _nest_for(
    stages: Stages, name: str, store: Store, extents: Extents, config: VectorConfig
) -> "_Run | _Squares":
    nest = LoopNest.of(store.indices[0], [store], extents)
    config = replace(config, threads=config.threads_for(prod(extents.values())))
    for across in nest.dims[:-1]:
        if crossing := _crossing(nest.nodes[0], nest.dims[-1], across):
            return _Squares(stages, name, nest, across, crossing, config)
    return _Run(stages, name, nest, config)


def _crossing(store: Store, along: Dim, across: Dim) -> list[Load]:
    """The loads that are contiguous `across` the lanes, and far apart along them."""
    return [
        load
        for load in find(store.value, ir.TensorLoad)
        if across.bound > NARROW_STRIDE
        and load.ty.dtype.bits <= 32
        and stride_of(load.indices[0], across.index) == 1
        and typical(sized_stride_of(load.indices[0], along.index) or 0) > NARROW_STRIDE
        and not any(is_call(call, "if_then_else") for call in find(store, ir.Call))
    ]


class _Run:
    """Through the result in the order of its memory, a few vectors at a time."""

    def __init__(self, stages: Stages, name: str, nest: LoopNest, config: VectorConfig) -> None:
        self._config = config
        self._tiling = Tiling(block_sizes(nest.dims, config.threads, {nest.dims[-1]: config.width}))
        self._result = stages.output(name, self._tiling.axes, nest.nodes[0])

    def place(self, plan: Plan) -> None:
        plan.parallelize(self._result, self._tiling.blocks.values(), self._config.threads)
        plan.vectorize(self._result, self._tiling.axes[-1], self._config.width)


class _Squares:
    """A square of lanes at a time, with operands that lie the other way transposed in registers.

    for each square:
        rows[lane, :] = operand;  transposed[line, :] = transpose(rows)
        for line: result[line, :] = f(transposed[line, :])
    """

    def __init__(
        self,
        stages: Stages,
        name: str,
        nest: LoopNest,
        across: Dim,
        loads: list[Load],
        config: VectorConfig,
    ) -> None:
        along, self._config = nest.dims[-1], config
        tiles = {across: config.lanes, along: config.lanes}
        order = [*(dim for dim in nest.dims if dim not in tiles), across, along]
        self._tiling = tiling = Tiling(block_sizes(order, config.threads, tiles), tiles)
        self._line = line = tiling.steps[across].lanes("line")
        self._lane = lane = tiling.steps[along].lanes()
        inside = all_of([line.inside(), lane.inside()])
        axes = [*tiling.axes, lane, line]
        self._squares = [
            (x, Square(stages, f"{name}_{i}", axes, x, inside)) for i, x in enumerate(loads)
        ]
        values = {load: square.decoded(square.transposed()) for load, square in self._squares}

        def replaced(load: Load, _: Mutator) -> Expr:
            return values.get(load, load)

        store = tvm_ffi.structural_mutate(nest.nodes[0], (ir.TensorLoad, replaced))
        self._result = stages.output(name, [*tiling.axes, line, lane], store, inside)

    def place(self, plan: Plan) -> None:
        result, tile = self._result, self._tiling.axes[-1]
        for load, square in self._squares:
            square.place(plan, result, tile, [load], 2 * LINE, stored=False)
        plan.parallelize(result, self._tiling.blocks.values(), self._config.threads)
        plan.unroll(result, self._line)
        plan.vectorize(result, self._lane, self._lane.extent)
