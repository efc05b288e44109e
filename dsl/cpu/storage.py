"""Lowering: give every buffer a place, and every access one flat index."""

from collections.abc import Sequence
from math import lcm, prod

import tvm_ffi
from tvm import ir, tirx

from tilewright.dsl.cpu.dims import UNBOUNDED, Axis
from tilewright.dsl.cpu.memory import LINE, Buffer, Memory, Place, buffer, size_of
from tilewright.dsl.cpu.stages import Stage
from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Load,
    Mutator,
    Stmt,
    Store,
    Tree,
    Var,
    expect,
    extent_of,
    find,
    index,
    simplify,
    type_of,
)
from tilewright.problems.places import PER_THREAD
from tilewright.targets.sizes import ceil_div, round_up


class Storage:
    """The flat buffers of one region. Those with no place are on the stack, or in registers."""

    def __init__(self, memory: Memory) -> None:
        self.places: dict[Buffer, Place | None] = {}
        self.own_bytes = memory.used[PER_THREAD]
        self._memory = memory
        self._flat: dict[Buffer, Buffer] = {}

    def flatten(self, body: Tree, stages: Sequence[Stage] = ()) -> Tree:
        held = {stage.name: stage.held for stage in stages if type(stage) is Stage}

        def place(source: Buffer, at: Sequence[Expr]) -> tuple[Buffer, Expr]:
            shape = _shape(source, () if source in self._memory.places else held.get(source.name))
            strides = [int(s) for s in source.strides]
            strides = strides or [prod(shape[d + 1 :]) for d in range(len(shape))]
            start = sum((i * stride for i, stride in zip(at[:-1], strides, strict=False)), index(0))
            return self._flattened(source, shape[0] * strides[0]), simplify(start + at[-1])

        def load(node: Load, mutator: Mutator) -> Expr:
            flat, at = place(node.source, [mutator.mutate(i) for i in node.indices])
            return tirx.BufferLoad(flat, [at])

        def store(node: Store, mutator: Mutator) -> Stmt:
            flat, at = place(node.buffer, [mutator.mutate(i) for i in node.indices])
            return tirx.BufferStore(flat, mutator.mutate(node.value), [at])

        def allocation(node: Stmt, _: Mutator) -> Stmt:
            return tirx.Evaluate(0)

        def narrowing(
            node: tirx.Cast, mutator: Mutator
        ) -> Expr:  # where an intrinsic needs a constant
            node = mutator.default_mutate(node)
            is_index = type_of(node.value) == INDEX and not find(node, ir.TensorLoad)
            return tirx.Cast(node.ty, simplify(node.value)) if is_index else node

        callbacks = [
            (tirx.Cast, narrowing),
            (ir.TensorLoad, load),
            (tirx.BufferStore, store),
            (tirx.AllocBuffer, allocation),
        ]
        return tvm_ffi.structural_mutate(body, callbacks)

    def adopted(self, body: Stmt) -> Stmt:
        """Code that is flat already, over this region's own buffers."""

        def own(var: Var, _: Mutator) -> Expr:
            is_placed = var in self._memory.places
            return self._flattened(expect(var, Buffer), UNBOUNDED) if is_placed else var

        return tvm_ffi.structural_mutate(body, (tirx.Var, own))

    def _flattened(self, held: Buffer, size: int) -> Buffer:
        if held not in self._flat:
            if held.scope() == "local":  # registers are accessed whole, even by a ragged last row
                row = int(held.shape[-1])
                size += (1 << (row - 1).bit_length()) - row
            flat = self._flat[held] = buffer([size], str(held.dtype), held.name, held.scope())
            self.places[flat] = self._memory.places.get(held)
            if self.places[flat] is None and held.scope() == "global":
                self.places[flat] = Place(PER_THREAD, self.own_bytes)
                self.own_bytes += size_of(flat)
        return self._flat[held]


def _shape(held: Buffer, axes: Sequence[Axis] | None) -> list[int]:
    """A stage that holds all of a dimension that varies has room for just what the call needs."""
    shape = [extent_of(extent) for extent in held.shape]
    if held.scope() == "global" and not len(held.strides):
        for d, axis in enumerate(axes or ()):
            if axis.dim.varies and axis.parent is None and shape[d] == axis.extent > 1:
                grain = LINE // 4 if d == len(shape) - 1 else 1
                shape[d] = round_up(ceil_div(axis.dim.length, axis.unit), lcm(grain, axis.grain))
    return shape
