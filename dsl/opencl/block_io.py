"""2-D block loads and prefetch, as cl_intel_subgroup_2d_block_io has them."""

from dataclasses import dataclass
from itertools import product
from math import gcd
from typing import NamedTuple

from tvm import tirx

from tilewright.dsl.expr import (
    Expr,
    cast,
    constant_of,
    index,
    simplify,
    sized_stride_of,
    substitute,
)
from tilewright.dsl.expr.indices import recombined
from tilewright.dsl.gpu.evaluate import Known, offset_of
from tilewright.dsl.gpu.grid import GlobalTensor, carrier
from tilewright.dsl.gpu.statements import Registers, when
from tilewright.dsl.opencl.builtins import result, run, spelled, vector
from tilewright.dsl.opencl.grid import Grid
from tilewright.dsl.patterns.contraction import Axes
from tilewright.problems.sizes import factor, greatest, least
from tilewright.targets.sizes import ceil_div, round_up

LINE = 64
"""The bytes of the narrowest surface, and the alignment of its start."""

_PITCH_UNIT, _WIDTH_UNIT, _LIMIT = 16, 4, 1 << 24
_PREFIX, _PREFETCHED_ROWS = "intel_sub_group_2d_block", 8

# Drivers from before the extension have built-ins for the least blocks, and none to prefetch.
_OLD_READ = """#ifndef cl_intel_subgroup_2d_block_io
{type}8 __builtin_IB_subgroup_block_read_flat_{old}(long, int, int, int, int2);
void {name}(__global void* base, int width, int height, int pitch, int2 at, {type}* to) {{
  __attribute__((opencl_unroll_hint)) for (int i = 0; i < {count}; i++)
    vstore8(__builtin_IB_subgroup_block_read_flat_{old}((long)base, width - 1, height - 1,
            pitch - 1, at + (int2)(i / {down} * {columns}, i % {down} * {rows})), i, to);
}}
#endif"""
_OLD_PREFETCH = "#ifndef cl_intel_subgroup_2d_block_io\n#define {name}(...)\n#endif"


class Block(NamedTuple):
    """The least block of a kind, which gives each lane one fragment: 8 items of a `type`. One load
    takes so many of them `down` and `across`, at most."""

    kind: str
    bits: int
    rows: int
    columns: int
    type: str
    down: int
    across: int
    old: str


def block_for(which: str, bits: int, along_k: bool) -> Block:
    """For "a" or "b", whose lines may run along K. B's then come transposed, as whole words."""
    k = 256 // bits
    if which == "a":
        return Block("read", bits, 8, k, "uint16", 4, 2, f"u{bits}_m8k{k}v1")
    if along_k:
        return Block("read_transpose", 32, 16, 8, "uint32", 1, 1, "transpose_u32_k8")
    return Block("read_transform", bits, k, 16, "uint32", 32 // k, 2, f"transform_u{bits}_k{k}")


@dataclass(frozen=True)
class Surface:
    """A matrix at each batch index, within the extension's limits. Its `width` and `pitch` are in
    bytes. What lies outside it is read as zeros, and its memory is not touched."""

    place: GlobalTensor
    start: Expr
    width: int
    height: int
    pitch: int

    @classmethod
    def find(
        cls, place: GlobalTensor, at: list[Expr], batch: Axes, lines: Axes, along: Axes
    ) -> "Surface | None":
        """That of the elements at an index, if they form one as these axes vary."""
        extents, size = (
            {**batch.extents, **lines.extents, **along.extents},
            place.spec.type.bits // 8,
        )
        offset = recombined(simplify(offset_of(place.spec, at), extents))
        width, pitch = along.size * size, _stride(offset, lines)
        steps = [sized_stride_of(offset, var) for var, n in batch.extents.items() if n != 1]
        if _stride(offset, along) != 1 or pitch is None or None in steps:
            return None
        pitch = round_up(width, _PITCH_UNIT) if lines.size == 1 else pitch * size
        legal = (
            constant_of(simplify(substitute(offset, dict.fromkeys(extents, index(0))))) == 0
            and all(step == 0 or factor(step * size) % LINE == 0 for step in steps)
            and factor(width) % _WIDTH_UNIT == factor(pitch) % _PITCH_UNIT == 0
            and least(width) >= LINE
            and least(pitch - width) >= 0
            and max(greatest(pitch), greatest(lines.size)) <= _LIMIT
        )
        start = substitute(offset, dict.fromkeys([*lines.extents, *along.extents], index(0)))
        return cls(place, start, width, lines.size, pitch) if legal else None

    def load(
        self, grid: Grid, known: Known, block: Block, x: Expr, y: Expr, down: int, across: int
    ) -> dict[tuple[int, int], Expr]:
        """The fragments of so many least blocks from element `x` of line `y` on, by position."""
        high, wide = gcd(down, block.down), gcd(across, block.across)
        shape = f"{block.bits}b_{high * block.rows}r{block.columns}x{wide}c"
        name, fragments = f"{_PREFIX}_{block.kind}_{shape}", {}
        fields = {"name": name, "type": spelled(block.type), "down": high, "count": high * wide}
        grid.definitions[name] = _OLD_READ.format_map(block._asdict() | fields)
        x //= block.bits // self.place.spec.type.bits
        for top, left in product(range(0, down, high), range(0, across, wide)):
            first = tirx.address_of(Registers(8 * high * wide, block.type)[0])
            corner = x + left * block.columns, y + top * block.rows
            run(name, *self._arguments(grid, known, *corner), first)
            for i in range(high * wide):
                loaded = result(f"{block.type}x8", "vload8", i, first)
                fragments[top + i % high, left + i // high] = loaded
        return fragments

    def prefetch(self, grid: Grid, known: Known, x: Expr, y: Expr, width: int, height: int) -> None:
        """Ask for a tile. The block's sub-groups each take some of its pieces."""
        bits, count = self.place.spec.type.bits, grid.threads // grid.warp_size
        columns = 8 * LINE // bits
        name = f"{_PREFIX}_prefetch_{bits}b_{_PREFETCHED_ROWS}r{columns // 2}x2c"
        grid.definitions[name] = _OLD_PREFETCH.format(name=name)
        across = ceil_div(width, columns)
        pieces = across * ceil_div(height, _PREFETCHED_ROWS)
        for first in range(0, pieces, count):
            piece = grid.warp + first
            corner = x + piece % across * columns, y + piece // across * _PREFETCHED_ROWS
            with when(piece < pieces if first + count > pieces else None):
                run(name, *self._arguments(grid, known, *corner))

    def _arguments(self, grid: Grid, known: Known, x: Expr, y: Expr) -> list[Expr]:
        base = grid.address(
            self.place, grid.evaluate(self.start, known), carrier(self.place.spec.type)
        )
        sizes = (cast(n, "int32") for n in (self.width, self.height, self.pitch))
        return [base, *sizes, vector([cast(x, "int32"), cast(y, "int32")])]


def _stride(offset: Expr, axes: Axes) -> int | None:
    """How far one step of the flat index moves, if that is always the same."""
    moving = [(var, extent) for var, extent in axes.extents.items() if extent != 1]
    step = stride = sized_stride_of(offset, moving[-1][0]) if moving else 0
    for var, extent in reversed(moving):
        if stride is None or sized_stride_of(offset, var) != stride:
            return None
        stride *= extent
    return step
