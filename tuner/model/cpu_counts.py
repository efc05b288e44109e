"""The instructions and memory accesses of a CPU kernel's parallel region."""

from dataclasses import dataclass
from itertools import pairwise
from math import ceil

import numpy as np
from tvm import ir, tirx
from tvm.target.codegen import llvm_get_intrinsic_name

from tilewright.dsl.expr import INDEX, TRANSCENDENTALS, Expr, Stmt, Var, called, constant_of, expect
from tilewright.dsl.expr.extremes import extern_name
from tilewright.tuner.model.correction import Array
from tilewright.tuner.model.walk import DEPTH, PROBED, Block, Loop, Values, Walker, addressed

_SAMPLES, _MOST_THREADS = 1024, 8
_TILE_ROWS, _TILE_ROW_BYTES = 16, 64
_SLOTS = {"Div": 20, "FloorDiv": 4, "FloorMod": 4, "Mod": 4, "Shuffle": 2, "sqrt": 30}
_SLOTS |= dict.fromkeys(TRANSCENDENTALS, 12)
_SLOTS |= dict.fromkeys(("Var", "Broadcast", "Ramp", "reinterpret", "tile_gap"), 0)
"""How many simple operations could have run instead."""

Step = tuple[int, float]
"""A stride in bytes, and how many places lie so far apart. Uneven gaps give minus their mean."""


@dataclass(eq=False)
class Access:
    """`width` bytes from `start` on, moved by one of the `steps` in each of its block's loops.

    A gather or a tile has several `rows`. An update has the `latency` of its operation.
    """

    buffer: str
    kind: str
    in_registers: bool
    start: int
    width: int
    steps: list[Step]
    rows: Step = (0, 1)
    latency: int = 0


class RegionCounts(Walker[Access]):
    """The samples take turns among a few of the region's threads, `sampled` of them."""

    def __init__(self, body: Stmt, part: Var, parts: Var, threads: int, vector_bits: int) -> None:
        self.threads, self.sampled, self._bits = threads, min(threads, _MOST_THREADS), vector_bits
        sequence, thread = np.divmod(
            np.arange(_SAMPLES // self.sampled * self.sampled), self.sampled
        )
        super().__init__(sequence, Values(), Values(0))
        self.samples.set(part, np.linspace(0, threads - 1, self.sampled).astype(int)[thread])
        self.probe.set(part, 0)
        for values in (self.samples, self.probe):
            values.set(parts, threads)
        self.walk(body)

    def by_thread(self, block: Block[Access]) -> Array:
        """How often each of the sampled threads runs a block."""
        return np.asarray(block.runs.reshape(-1, self.sampled).mean(0))

    def load(self, node: ir.TensorLoad, block: Block[Access]) -> None:
        self._access("load", node.source, node.indices[0], block)

    def store(self, node: tirx.BufferStore, block: Block[Access]) -> None:
        before = len(block.accesses)
        self.compute(node.value, block)
        access = self._access("store", node.buffer, node.indices[0], block)
        place = access.buffer, access.start, access.steps
        if any(
            (each.buffer, each.start, each.steps) == place for each in block.accesses[before:-1]
        ):
            is_quick = not isinstance(node.value, ir.Call) and "int" in str(node.value.ty.dtype)
            access.latency = (1 if is_quick else 4) + 6 * (not access.in_registers)

    def call(self, node: ir.Call, block: Block[Access]) -> None:
        name, operands = called(node) or "", list(node.args)
        if name.startswith("call_"):
            number = constant_of(operands.pop(0))
            name = extern_name(node) if number is None else llvm_get_intrinsic_name(number)
        if name in ("masked_load", "masked_store"):
            source, *values, at, _ = operands
            self._access(name.removeprefix("masked_"), expect(source, tirx.Buffer), at, block)
            block.counts["masked"] += 1
            operands = values
        elif places := addressed(operands):
            place = expect(places[0], ir.TensorLoad)
            kind = "prefetch" if "prefetch" in name else "store" if "store" in name else "load"
            access = self._access(kind, place.source, place.indices[0], block)
            if ".tile" in name:
                access.width, access.rows = _TILE_ROW_BYTES, (self.probe(operands[-1]), _TILE_ROWS)
            return
        elif ".tdp" in name or ".tile" in name:
            block.counts["tile"] += ".tdp" in name
            return
        else:
            self.operation(name, node, block)
        for operand in operands:
            self.compute(operand, block)

    def operation(self, kind: str, node: Expr, block: Block[Access]) -> None:
        test = getattr(node, "condition", node)  # A tail's mask is made once, and costs no more.
        if (slots := _SLOTS.get(kind, 1)) and not isinstance(getattr(test, "a", 0), tirx.Ramp):
            type = node.ty.dtype
            if str(type) in (INDEX, "bool"):
                block.counts["scalar"] += slots
            else:
                block.counts["vector"] += slots * max(1, ceil(type.bits * type.lanes / self._bits))

    def _access(self, kind: str, source: tirx.Buffer, at: Expr, block: Block[Access]) -> Access:
        size, lanes, stride = max(1, source.dtype.bits // 8), at.ty.dtype.lanes, 1
        if lanes > 1:
            stride = constant_of(at.stride) or 0 if isinstance(at, tirx.Ramp) else 0
        offsets = np.broadcast_to(self.probe(at) * size, (DEPTH, PROBED))
        steps = [_step(row, loop) for row, loop in zip(offsets, block.loops, strict=False)]
        access = Access(
            source.name, kind, source.scope() == "local", int(offsets[0, 0]), size, steps
        )
        if stride == 1:
            access.width *= lanes
        else:
            access.rows = abs(stride) * size or size, lanes
        block.accesses.append(access)
        return access


def _step(offsets: Array, loop: Loop) -> Step:
    taken = offsets[: ceil(loop.trips)].tolist()
    if (places := len(set(taken))) == 1:
        return 0, 1
    gaps = {after - before for before, after in pairwise(taken)} - {0}
    grows = taken[-1] not in taken[: len(taken) // 2]
    count = places * loop.trips / len(taken) if grows else places
    return abs(gaps.pop()) if len(gaps) == 1 else (min(taken) - max(taken)) // (places - 1), count
