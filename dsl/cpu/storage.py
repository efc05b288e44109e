"""Lowering: give every buffer a place, and every access one flat index."""

from collections.abc import Sequence
from math import prod

import tvm_ffi
from tvm import ir, tirx

from tilewright.dsl.cpu.memory import Buffer, Memory, Place, buffer, size_of
from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Load,
    Mutator,
    Stmt,
    Store,
    Tree,
    extent_of,
    find,
    index,
    simplify,
    type_of,
)
from tilewright.problems.places import PER_THREAD


class Storage:
    """The flat buffers of one region. Those with no place are on the stack, or in registers."""

    def __init__(self, memory: Memory) -> None:
        self.places: dict[Buffer, Place | None] = {}
        self.own_bytes = memory.used[PER_THREAD]
        self._memory = memory
        self._flat: dict[Buffer, Buffer] = {}

    def flatten(self, body: Tree) -> Tree:
        def load(node: Load, mutator: Mutator) -> Expr:
            at = _offset(node.source, [mutator.mutate(i) for i in node.indices])
            return tirx.BufferLoad(self._flattened(node.source), [at])

        def store(node: Store, mutator: Mutator) -> Stmt:
            at = _offset(node.buffer, [mutator.mutate(i) for i in node.indices])
            return tirx.BufferStore(self._flattened(node.buffer), mutator.mutate(node.value), [at])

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

    def _flattened(self, held: Buffer) -> Buffer:
        if held not in self._flat:
            size = extent_of(held.shape[0]) * _strides(held)[0]
            if held.scope() == "local":  # registers are accessed whole, even by a ragged last row
                row = int(held.shape[-1])
                size += (1 << (row - 1).bit_length()) - row
            flat = self._flat[held] = buffer([size], str(held.dtype), held.name, held.scope())
            self.places[flat] = self._memory.places.get(held)
            if self.places[flat] is None and held.scope() == "global":
                self.places[flat] = Place(PER_THREAD, self.own_bytes)
                self.own_bytes += size_of(flat)
        return self._flat[held]


def _strides(held: Buffer) -> list[int]:
    shape = [extent_of(extent) for extent in held.shape]
    return [int(s) for s in held.strides] or [prod(shape[d + 1 :]) for d in range(len(shape))]


def _offset(held: Buffer, at: Sequence[Expr]) -> Expr:
    *outer, last = at
    start = sum((i * stride for i, stride in zip(outer, _strides(held), strict=False)), index(0))
    return simplify(start + last)
