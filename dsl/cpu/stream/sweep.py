"""Sweeps: loop nests that store every element of a tensor once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from tilewright.dsl.cpu.codecs import bits_as
from tilewright.dsl.cpu.dims import Dim
from tilewright.dsl.cpu.intrinsics.vector import word_transpose
from tilewright.dsl.cpu.memory import LINE, Memory
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stages
from tilewright.dsl.cpu.stream.walk import Extents, LoopNest, Walk, divisions, shared_out, tidied
from tilewright.dsl.expr import (
    Expr,
    Stmt,
    Var,
    all_of,
    called,
    cast,
    constant_of,
    find,
    guarded,
    stride_of,
    substitute,
    type_of,
)
from tilewright.targets.instructions import MMAS

LEAST_SHARE = 2048
"""Elements that are worth giving to a thread which is already awake."""
NARROW_STRIDE = 4
"""Elements up to this far apart are picked out of whole vectors, rather than transposed."""


@dataclass(frozen=True)
class VectorConfig:
    """`lanes` fill a register, and an inner loop takes `vectors` registers at a time."""

    threads: int
    lanes: int
    vectors: int = 1

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    def threads_for(self, elements: int) -> int:
        return max(1, min(self.threads, elements // LEAST_SHARE))


@dataclass(frozen=True)
class Assignment:
    """`name[at] = value`, for every value of the variables in `extents`, for `Loops.assign`.

    The name is that of an output, or of a tensor for which memory is kept.
    """

    name: str
    at: Sequence[Expr]
    value: Expr
    extents: Extents

    def pieces(self, memory: Memory) -> Iterator[tuple[Stmt, Extents]]:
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


Job = Assignment


def _cuts(store: Stmt, extents: Extents) -> Iterator[tuple[Var, int]]:
    for call in find(store, ir.Call):
        if called(call) == "if_then_else" and isinstance(test := call.args[0], tirx.LT):
            for var in extents:
                past = constant_of(tidied(test.b - test.a + var, extents))
                if past and 0 < past < extents[var]:
                    yield var, past
    for var, by in divisions(store, extents):
        if extents[var] % by and by > 2:
            yield var, extents[var] // by * by


def sweeps(memory: Memory, jobs: Sequence[Job], pace: VectorConfig) -> list[Plan]:
    """One phase for jobs that do not read one another's results; none if they are all empty."""
    nest = Stages(memory)
    pieces = [piece for job in jobs for piece in job.pieces(memory)]
    loops = [_sweep(nest, f"result{i}", *piece, pace) for i, piece in enumerate(pieces)]
    if not loops:
        return []
    plan = Plan(nest)
    for each in loops:
        each.place(plan)
    return [plan]


def _sweep(
    nest: Stages, name: str, store: Stmt, extents: Extents, pace: VectorConfig
) -> "_Run | _Squares":
    walk = Walk.of(store.indices[0], [store], extents)
    pace = VectorConfig(pace.threads_for(prod(extents.values())), pace.lanes, pace.vectors)
    for across in walk.dims[:-1]:
        if crossing := _crossing(walk.nodes[0], walk.dims[-1], across):
            return _Squares(nest, name, walk, across, crossing, pace)
    return _Run(nest, name, walk, pace)


def _crossing(store: Stmt, along: Dim, across: Dim) -> list[Expr]:
    """The loads that are contiguous `across` the lanes, and far apart along them."""
    return [
        load
        for load in find(store.value, ir.TensorLoad)
        if across.bound > NARROW_STRIDE
        and load.ty.dtype.bits <= 32
        and stride_of(load.indices[0], across.index) == 1
        and (stride_of(load.indices[0], along.index) or 0) > NARROW_STRIDE
        and not any(called(call) == "if_then_else" for call in find(store, ir.Call))
    ]


class _Run:
    """Through the result in the order of its memory, a few vectors at a time."""

    def __init__(self, nest: Stages, name: str, walk: Walk, pace: VectorConfig) -> None:
        self._pace = pace
        self._loops = LoopNest(shared_out(walk.dims, pace.threads, {walk.dims[-1]: pace.width}))
        self._result = nest.output(name, self._loops.axes, walk.nodes[0])

    def place(self, plan: Plan) -> None:
        plan.parallelize(self._result, self._loops.blocks.values(), self._pace.threads)
        plan.vectorize(self._result, self._loops.axes[-1], self._pace.width)


class _Squares:
    """A square of lanes at a time, with the operands that lie the other way turned in registers.

    for each square:
        rows[lane, :] = operand;  turned[line, :] = transpose(rows)
        for line: result[line, :] = f(turned[line, :])
    """

    def __init__(
        self,
        nest: Stages,
        name: str,
        walk: Walk,
        across: Dim,
        loads: list[Expr],
        pace: VectorConfig,
    ) -> None:
        along, self._pace, self._loads = walk.dims[-1], pace, loads
        tiles = {across: pace.lanes, along: pace.lanes}
        order = [*(dim for dim in walk.dims if dim not in tiles), across, along]
        self._loops = loops = LoopNest(shared_out(order, pace.threads, tiles), tiles)
        self._line = line = loops.steps[across].lanes("line")
        self._lane = lane = loops.steps[along].lanes()
        inside = all_of([line.inside(), lane.inside()])
        self._stages, values = [], {}
        for i, load in enumerate(loads):
            word = bits_as("float32", load if load.ty.dtype.bits == 32 else cast(load, "int32"))
            rows = nest.stage(f"{name}_rows{i}", [*loops.axes, lane, line], guarded(inside, word))
            turned = nest.stage(f"{name}_turned{i}", [*loops.axes, line, lane], rows())
            self._stages.append((rows, turned))
            type = type_of(load)
            values[load] = turned() if type == "float32" else cast(bits_as("int32", turned()), type)

        def replaced(load: Expr, _: Any) -> Expr:
            return values.get(load, load)

        store = tvm_ffi.structural_mutate(walk.nodes[0], (ir.TensorLoad, replaced))
        self._result = nest.output(name, [*loops.axes, line, lane], store, inside)

    def place(self, plan: Plan) -> None:
        square, line, lane = self._loops.axes[-1], self._line, self._lane
        for rows, turned in self._stages:
            plan.compute_at(turned, self._result, square)
            plan.compute_at(rows, turned, square)
        plan.parallelize(self._result, self._loops.blocks.values(), self._pace.threads)
        for rows, turned in self._stages:
            plan.keep_in_registers(rows, turned)
            plan.unroll(rows, lane)
            plan.vectorize(rows, line, line.extent)
            plan.tensorize(turned, word_transpose(MMAS["fma"], line.extent))
        # So many streams at once are more than the hardware's prefetchers follow.
        for load, (rows, _) in zip(self._loads, self._stages, strict=True):
            ahead = tirx.BufferLoad(
                load.source, [load.indices[0] + 2 * LINE * 8 // load.ty.dtype.bits]
            )
            plan.prefetch(rows, lane, [ahead], level=2)
        plan.unroll(self._result, line)
        plan.vectorize(self._result, lane, lane.extent)
