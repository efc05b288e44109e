"""The instructions, bytes and registers of a CUDA launch, read from its threads' code."""

import re
from functools import lru_cache
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from tvm import ir, tirx

from tilewright.dsl.cuda.grid import WARP, Grid
from tilewright.dsl.expr import TRANSCENDENTALS, Expr, called, constant_of, expect
from tilewright.dsl.expr.extremes import extern_name
from tilewright.tuner.model.correction import Array
from tilewright.tuner.model.walk import DEPTH, PROBED, Block, Values, Walker, addressed

_BLOCKS = 24
_SECTOR, _LINE, _BANKS = 32, 128, 32
_KINDS = {
    "wgmma.mma_async": "wgmma", "mma.sync": "mma", "cp.async.bulk.tensor": "box",
    "cp.async.bulk.shared": "bulk", "cp.async.cg": "copy", "cp.async.wait_group": "wait",
    "ld.acquire": "flag", "st.shared::cluster": "remote", "ld.shared::cluster": "remote",
    "ld.global": "global load", "st.global": "global store", "ld.shared": "shared",
    "st.shared": "shared", "ldmatrix": "matrix", "stmatrix": "matrix", "shfl.": "shuffle",
    "ex2.": "special", "rcp.": "special", "tanh.": "special", "cvt.rn": "convert",
    "bar.sync": "barrier", "barrier.cluster.wait": "cluster barrier", "mbarrier.try_wait": "wait",
    "wgmma.wait_group.sync.aligned 0": "drain", "elect.": "elect", "nctaid": "blocks",
    "setmaxnreg.inc": "registers", '"mov.b32': "", '""': "",
}  # fmt: skip
"""By what its PTX contains, the kind of an instruction. The empty one costs nothing."""


@lru_cache(maxsize=1024)
def _kind(source: str) -> str:
    return next((kind for text, kind in _KINDS.items() if text in source), "simple")


class _Values(Values):
    launched = 1

    def otherwise(self, node: Expr) -> Any:
        is_count = called(node) == "cuda.func_call" and _kind(_source(node)) == "blocks"
        return self.launched if is_count else super().otherwise(node)


class LaunchCounts(Walker[None]):
    """A row of the samples is a warp of one of a few blocks, and a column is a lane.

    Counts are for a warp, and those of bytes for a lane. Of the `blocks`, `launched` run.
    """

    def __init__(self, grid: Grid, launched: int) -> None:
        self.grid, self.warps = grid, grid.threads // WARP
        self.register_limit = 0
        sequence, warp = np.divmod(np.arange(_BLOCKS * self.warps)[:, None], self.warps)
        samples, probe = _Values(), _Values(0)
        samples.launched = probe.launched = launched
        super().__init__(sequence, samples, probe)
        self._lanes = np.arange(WARP)[None, :]
        samples.set(grid.block, (sequence * 0.618034 % 1 * launched).astype(int))
        samples.set(grid.thread, warp * WARP + self._lanes)
        probe.set(grid.block, 0)
        probe.set(grid.thread, np.arange(PROBED) * (np.arange(DEPTH) == DEPTH - 1)[:, None])
        self._boxes = {
            hash(name): prod(map.box) * map.place.spec.type.bits // 8
            for map, name in grid.maps.items()
        }
        self._clock = 0
        self._born: dict[int, int] = {}
        self._used: dict[tuple[int, int | None], int] = {}
        self.walk(grid.function.body)

    def by_warp(self, block: Block[None]) -> tuple[Array, Array]:
        """For each sampled block and warp, how often the warp runs it, and its lanes in all."""
        lanes = np.broadcast_to(block.runs, (_BLOCKS * self.warps, WARP))
        return lanes.max(1).reshape(_BLOCKS, -1), lanes.sum(1).reshape(_BLOCKS, -1)

    @property
    def registers(self) -> int:
        """The most values that are alive at once, in the order of the text."""
        lives = [(self._born[name], last + 1) for (name, _), last in self._used.items()]
        changes = sorted(pair for first, last in lives for pair in ((first, 1), (last, -1)))
        return max(accumulate(change for _, change in changes), default=0)

    def bind(self, name: tirx.Var, value: Expr, block: Block[None]) -> None:
        super().bind(name, value, block)
        if getattr(name.ty, "dtype", "") not in ("int32", "int64", "bool"):  # Those are remade.
            self._use(name, 0)

    def load(self, node: ir.TensorLoad, block: Block[None]) -> None:
        self._element("global load", node.source, node.indices[0], block)

    def store(self, node: tirx.BufferStore, block: Block[None]) -> None:
        self.compute(node.value, block)
        self._element("global store", node.buffer, node.indices[0], block)

    def operation(self, kind: str, node: Expr, block: Block[None]) -> None:
        if kind == "Var":
            if hash(node) in self._born:
                self._use(node, 0)
        elif kind in (*TRANSCENDENTALS, "sqrt") or (kind == "Div" and _is_float(node)):
            block.counts["special"] += 1
            block.counts["issue"] += 8
        elif kind != "reinterpret":
            block.counts["issue"] += 1

    def call(self, node: ir.Call, block: Block[None]) -> None:
        name, operands = called(node) or "", list(node.args)
        if name == "cuda.func_call":
            self._instruction(source := _source(node), operands := operands[1:-1], block)
            if _kind(source) == "wgmma":  # Its many operands are a few arrays.
                operands = [operands[0], *operands[-6:]]
            if _kind(source) not in ("simple", "convert", "special", ""):  # The rest are addresses.
                operands = [
                    each
                    for each in operands
                    if isinstance(each, tirx.Var | ir.TensorLoad) or _is_float(each)
                ]
        elif name != "address_of":
            self.operation(extern_name(node) if "extern" in name else name, node, block)
        for operand in operands * (name != "address_of"):
            self.compute(operand, block)

    def _instruction(self, source: str, operands: list[Expr], block: Block[None]) -> None:
        kind, counts = _kind(source), block.counts
        counts["issue"] += bool(kind)
        words = int(found[1]) if (found := re.search(r"\.[vx](\d)\.", source)) else 1
        if kind == "wgmma":
            columns = int(expect(re.search(r"m64n(\d+)", source), re.Match)[1])
            counts["tensor"] += columns / 8
            counts["shared"] += (columns + 64 * ("mov.b64 a" in source)) / 16
        elif kind == "mma":
            counts["tensor"] += 1.5
        elif kind == "box":
            [size] = (self._boxes[hash(each)] for each in addressed(operands))
            counts["bytes stored" if ".global.shared" in source else "bytes copied"] += size
            counts["boxes"] += 1
        elif kind == "bulk":
            counts["bytes copied"] += int(expect(re.search(r"\], (\d+),", source), re.Match)[1])
        elif kind in ("copy", "global load", "global store"):
            for place in addressed(operands):
                load = expect(place, ir.TensorLoad)
                self._global(
                    kind, load.source, load.indices[0], 16 if kind == "copy" else 4 * words, block
                )
        elif kind == "shared":
            addresses = self._by_lane(operands[words if "ld.shared" in source else 0])
            touched = {at // 4 + word for at in addresses for word in range(words)}
            counts["shared"] += np.bincount([word % _BANKS for word in touched]).max()
            counts["shared loads"] += "ld.shared" in source
        elif kind in ("matrix", "remote"):
            counts["shared" if kind == "matrix" else kind] += words
        elif kind == "elect":
            self.samples.set(expect(operands[0], ir.TensorLoad).source, self._lanes == 0)
        elif kind == "registers":
            self.register_limit = int(expect(re.search(r"u32 (\d+)", source), re.Match)[1])
        else:
            counts[kind] += 1
        if "shfl.sync.idx" in source:  # It tells the compiler that the lanes agree.
            for values in (self.samples, self.probe):
                values.set(expect(operands[0], ir.TensorLoad).source, operands[1])

    def _element(self, kind: str, source: tirx.Buffer, at: Expr, block: Block[None]) -> None:
        if hash(source) in self._born or source.scope() == "local":
            self._use(source, constant_of(at))
        else:
            block.counts["issue"] += 2
            self._global(kind, source, at, source.dtype.bits // 8, block)

    def _global(
        self, kind: str, source: tirx.Buffer, at: Expr, width: int, block: Block[None]
    ) -> None:
        addresses = [each * source.dtype.bits // 8 for each in self._by_lane(at)]
        name = {"copy": "copied", "global load": "loaded", "global store": "stored"}[kind]
        sectors = len({address // _SECTOR for address in addresses})
        block.counts[f"bytes {name}"] += sectors * _SECTOR / WARP
        block.counts["bytes wasted"] += max(0, sectors * _SECTOR / WARP - width)
        block.counts["lines"] += len({address // _LINE for address in addresses})
        block.counts[kind] += 1

    def _by_lane(self, at: Expr) -> list[int]:
        return list(np.broadcast_to(self.probe(at), (DEPTH, PROBED))[-1, :WARP].tolist())

    def _use(self, name: Expr, element: int | None) -> None:
        """An array's registers are all taken when one is first used, and freed one by one."""
        self._clock += 1
        self._born.setdefault(hash(name), self._clock)
        self._used[hash(name), element] = self._clock


def _is_float(node: Expr) -> bool:
    return "float" in getattr(node.ty, "dtype", "")


def _source(call: Expr) -> str:
    return expect(expect(call, ir.Call).args[-1], ir.StringImm).value
