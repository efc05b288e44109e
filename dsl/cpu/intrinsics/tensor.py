"""Tensor intrinsics: a small loop nest, and the instructions that compute the same."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tvm import ir, s_tir, tirx

from tilewright.dsl.cpu.memory import Buffer
from tilewright.dsl.cpu.stages import block, region, regions
from tilewright.dsl.expr import INDEX, Stmt, Store, find, index


@dataclass(frozen=True)
class BufferSpec:
    """An operand of a tensor intrinsic. Its `scope` is "local" for a stage in registers, and
    otherwise "global".
    """

    shape: tuple[int, ...]
    type: str
    scope: str = "local"


@dataclass(frozen=True)
class TensorIntrinsic:
    """`meaning(*buffers, *loop variables)` is the one store inside `loops`; `lowering(*buffers)`
    replaces them all. The first operand is written. Loops named in `reduced` are summed over.

    A reduction's first values are set by `start`, or else by vector stores. If only an instruction
    can read its results, `store` is that one, for the stage that follows.
    A thread runs `enter` before it first uses the intrinsic in a parallel region, and `leave`
    at its end.
    """

    name: str
    operands: Sequence[BufferSpec]
    loops: Mapping[str, int]
    meaning: Callable[..., Store]
    lowering: Callable[..., Stmt]
    reduced: tuple[str, ...] = ()
    start: "TensorIntrinsic | None" = field(default=None, kw_only=True)
    store: "TensorIntrinsic | None" = field(default=None, kw_only=True)
    enter: Callable[[], Stmt] | None = field(default=None, kw_only=True)
    leave: Callable[[], Stmt] | None = field(default=None, kw_only=True)

    def register(self) -> str:
        """Make it known to TVM, under the name that is returned."""
        if s_tir.TensorIntrin.get(self.name, allow_missing=True) is None:
            described, lowered = self._buffers(), self._buffers()
            at = {name: tirx.Var(f"v{name}", INDEX) for name in self.loops}
            store = self.meaning(*described, *at.values())
            loads = find(store.value, ir.TensorLoad)
            read = list(dict.fromkeys(described.index(load.source) for load in loads))
            nest = block(
                "update",
                [(at[name], extent, name in self.reduced) for name, extent in self.loops.items()],
                regions(loads),
                region(store.buffer, store.indices),
                store,
            )
            s_tir.TensorIntrin.register(
                self.name,
                _function(described, read, nest),
                _function(lowered, read, self.lowering(*lowered)),
            )
        return self.name

    def _buffers(self) -> list[Buffer]:
        return [
            tirx.decl_buffer(
                [index(extent) for extent in operand.shape],
                operand.type,
                f"operand{position}",
                strides=[*(tirx.Var("stride", INDEX) for _ in operand.shape[1:]), index(1)],
                scope=operand.scope,
                offset_factor=1,
                layout=None,
            )
            for position, operand in enumerate(self.operands)
        ]


def _function(buffers: list[Buffer], read: list[int], body: Stmt) -> tirx.PrimFunc:
    whole = [tirx.BufferRegion(b, [ir.Range(index(0), n) for n in b.shape]) for b in buffers]
    root = s_tir.SBlock([], [whole[position] for position in read], whole[:1], "root", body)
    return tirx.PrimFunc(buffers, s_tir.SBlockRealize([], True, root)).with_attr("s_tir", True)
