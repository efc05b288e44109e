"""Attention's operands as runs of tokens that TMA loads from wherever their sequence has them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import gcd

from tilewright.dsl.cuda import ptx
from tilewright.dsl.cuda.grid import WARPGROUP, Grid, TensorMap
from tilewright.dsl.cuda.operands import Operand
from tilewright.dsl.cuda.tma import ALONE, Matrix, SharedTile, fetch
from tilewright.dsl.cuda.wgmma import Descriptor
from tilewright.dsl.expr import Expr, cast, index, substitute, variable
from tilewright.dsl.gpu.heads import SequenceHeads
from tilewright.dsl.gpu.loops import Loops
from tilewright.dsl.gpu.statements import bind, loop, select, word
from tilewright.dsl.gpu.tiles import Multicast
from tilewright.dsl.patterns.matching import require, same
from tilewright.problems.dtypes import DType
from tilewright.targets.cuda.hardware import LINE
from tilewright.targets.sizes import ceil_div

_CHUNK = 16
_LOOKUPS = 12  # The pages that the producer looks up at once.
_WHOLE_BITS = {DType.BF16: 0x43004300, DType.F16: 0x64006400}
"""Pairs of the power of two whose last bit counts 1."""


class TokenOperand(Operand):
    """The "query", "key" or "value" in tiles of so many `tokens`, each a line of its channels.

    It loads as an `Operand` of the same contraction does. A query has a line for each head of its
    group. Keys and values come a page at a time, and past a sequence's end they are undefined.
    """

    def __init__(
        self, loops: Loops[Grid], heads: SequenceHeads, name: str, tokens: int, k_tile: int
    ) -> None:
        op = self._op = heads.output if name == "value" else heads.scores
        tensor, at = (op.a if name == "query" else op.b).source()
        place, order = loops.place(tensor), (2, 1, 3, 0) if name == "key" else (3, 1, 2, 0)
        sizes = tuple(place.spec.shape[dim] for dim in order)
        strides = [
            LINE if place.spec.shape[d] == 1 else place.spec.layout.strides[d] for d in order
        ]
        super().__init__(Matrix(place, sizes[0], (sizes[2], strides[2])), k_tile, name == "value")
        self._tokens, self._at = tokens, [at[dim] for dim in order]
        self._lines = {"query": op.m, "key": op.n, "value": op.k}[name]
        self._channels = op.n if name == "value" else op.k
        self._heads = heads.group if name == "query" else 1
        is_paged = name != "query" and "block_table" in op.problem.inputs
        self._run = gcd(tokens, sizes[2]) if is_paged else tokens
        box = LINE // self.matrix.itemsize, self._heads, self._run, 1
        self._map = TensorMap(place, sizes, tuple(strides[1:]), box, LINE)

        (token, *member), (channel,) = self._lines.extents, self._channels.extents
        run, step = variable("run"), variable("step")
        start = {token: run * self._run, channel: index(0), **dict.fromkeys(member, index(0))}
        first = list(substitute(list(at), start))
        for dim, moved in zip(order, (channel, *(member or [index(0)]), step), strict=False):
            first[dim] += moved
        extents = {step: self._run, **op.extents, **op.k.extents}
        each = substitute(tensor(*at), {token: run * self._run + step})
        require(same(each, tensor(*first), extents), f"{name} is read in runs of whole tokens")

    def arriving(self, size: int, outer: Expr, end: Expr | None = None, parts: int = 1) -> Expr:
        """The bytes that `load` brings."""
        return cast(self._tokens * self._heads * self.tile(0, size).panels * LINE, "int32")

    def load(
        self,
        grid: Grid,
        tile: SharedTile,
        at: Sequence[Expr],
        barrier: Expr,
        multicast: Multicast = ALONE,
    ) -> None:
        """Start loading a tile from a batch index, a row or column, and a position along K."""
        batch, line = at[0], at[2 if self.transposed else 1]
        known = self._op.m.at(index(0)) | self._op.batch.at(batch) | self._channels.at(index(0))
        runs = range(0, self._tokens, self._run)
        for some in (runs[i : i + _LOOKUPS] for i in range(0, len(runs), _LOOKUPS)):
            each = (known | self._lines.at(line + first) for first in some)
            places = [[bind(grid.evaluate(x, own)) for x in self._at[1:]] for own in each]
            for first, place in zip(some, places, strict=True):
                for byte in range(0, tile.width, LINE):
                    target, channel = (
                        tile.address + tile.offset(first, byte),
                        byte // self.matrix.itemsize,
                    )
                    fetch(grid, self._map, target, [channel, *place], barrier, multicast)

    def widened(self, grid: Grid, size: int, type: DType) -> "WideTile":
        """Shared memory for a copy, in 16 bits, of an 8-bit tile of that size."""
        return WideTile(grid, self, size, type)


class WideTile:
    """Where threads put an 8-bit tile as bf16 or f16, which hold it exactly, for wgmma to read."""

    def __init__(self, grid: Grid, operand: Operand, size: int, type: DType) -> None:
        self._grid, self._operand, self._size, self._type = grid, operand, size, type
        narrow = operand.tile(0, size)
        nbytes = SharedTile(0, narrow.lines, 2 * narrow.width).nbytes
        self._tile = SharedTile(grid.shared(nbytes, 8 * LINE), narrow.lines, 2 * narrow.width)

    @contextmanager
    def filling(
        self, address: Expr, threads: int, is_used: Expr | None = None, factor: Expr | None = None
    ) -> Iterator[Descriptor]:
        """The block's first `threads` widen the tile at an address, after running the body.

        Thread t takes a part of line `t % lines`. That becomes zeros unless it `is_used`, and is
        multiplied by any `factor`. The threads sync before the body, and again at the end.
        """
        grid, narrow = self._grid, self._operand.tile(address, self._size)
        line, chunks = bind(grid.thread % narrow.lines), ceil_div(narrow.width, _CHUNK)
        sharers, pair = threads // narrow.lines, None
        if factor is not None:
            (pair,) = grid.pack(self._type, [factor, factor])
        ptx.run(f"bar.sync 1, {threads}")
        yield Descriptor(self._tile, self._type, self._operand.transposed)
        own = [bind(first + grid.thread // narrow.lines) for first in range(0, chunks, sharers)]
        own[-1] = bind(select(own[-1] < chunks, own[-1], chunks - 1))
        loaded = [grid.load("shared", _at(narrow, line, chunk), 4, where=is_used) for chunk in own]
        for chunk, words in zip(own, loaded, strict=True):
            pairs = [x for bits in words for x in self._pairs(bind(bits))]
            if pair is not None:
                pairs = [self._of_pairs("mul", x, pair) for x in pairs]
            for half in range(2):
                target = _at(self._tile, line, 2 * chunk + half)
                grid.store("shared", target, pairs[4 * half : 4 * half + 4])
        ptx.run("fence.proxy.async.shared::cta")
        ptx.run(f"bar.sync 1, {threads}")

    def _pairs(self, bits: Expr) -> Iterator[Expr]:
        stored, grid = self._operand.type, self._grid
        for half in range(2):
            if stored.is_integer:  # The low 7 bits, less the top one, each over a power of two.
                spread = bind(
                    ptx.value("uint32", f"prmt.b32 %0, %1, %1, {0x202 * half + 0x100}", bits)
                )
                low, top = (
                    ptx.value(
                        "uint32",
                        f"lop3.b32 %0, %1, {mask}, {_WHOLE_BITS[self._type]}, 0xEA",
                        spread,
                    )
                    for mask in (0x7F007F, 0x800080)
                )
                yield self._of_pairs("sub", low, top)
                continue
            two = cast(bits >> word(16 * half), "uint16")
            halves = bind(ptx.value("uint32", f"cvt.rn.f16x2.{stored[3:]}x2 %0, %1", two))
            is_f16 = self._type is DType.F16
            yield (
                halves if is_f16 else grid.pack(self._type, grid.unpack(DType.F16, [halves], 2))[0]
            )

    def _of_pairs(self, name: str, a: Expr, b: Expr) -> Expr:
        return ptx.value("uint32", f"{name}.rn.{self._type}x2 %0, %1, %2", a, b)


def clear_lines(grid: Grid, tile: SharedTile, first: Expr) -> None:
    """In all of a warpgroup's threads, make zeros of a tile's lines from the `first` on."""
    start = first * LINE + grid.thread % WARPGROUP * _CHUNK
    with loop(start, tile.lines * LINE, WARPGROUP * _CHUNK) as byte:
        for panel in range(tile.panels):
            grid.store("shared", tile.address + tile.offset(0, panel * LINE) + byte, [word(0)] * 4)
    ptx.run("fence.proxy.async.shared::cta")
    ptx.run(f"bar.sync %0, {WARPGROUP}", 2 + grid.thread // WARPGROUP)


def _at(tile: SharedTile, line: Expr, chunk: Expr) -> Expr:
    """The swizzled address of 16 bytes."""
    return tile.address + (tile.offset(line, chunk * _CHUNK) ^ line % 8 * _CHUNK)
