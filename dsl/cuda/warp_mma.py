"""The matrix instruction of every GPU since Ampere: a warp adds 16 x 32 bytes times 32 bytes x 8.

Its operands are fragments in registers, which `ldmatrix` loads from swizzled shared memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd

from tilewright.dsl.cuda import ptx
from tilewright.dsl.cuda.grid import Grid
from tilewright.dsl.cuda.wgmma import K_BYTES
from tilewright.dsl.expr import Expr, cast
from tilewright.dsl.gpu.statements import Registers, word
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.targets.cuda.hardware import LINE

CHUNK = 16
"""Bytes that are copied, swizzled and read by `ldmatrix` as one."""

# For each type of operand: its name in PTX, the types it multiplies, and the least capability.
_TYPES = {
    DType.BF16: ("bf16", "bf16", 80),
    DType.F16: ("f16", "f16", 80),
    DType.F32: ("tf32", "tf32", 80),
    DType.S8: ("s8", "int8", 80),
    DType.U8: ("u8", "int8", 80),
    DType.F8_E4M3: ("e4m3", "fp8", 89),
    DType.F8_E5M2: ("e5m2", "fp8", 89),
}


@dataclass(frozen=True)
class WarpMma:
    """The instruction `mma.sync`, which `Loops.mma` gives.

    The 32 threads of a warp issue it together, to add 16 x `k` of type `a` times `k` x 8 of type
    `b` to sums in their registers. It takes f32 as tf32, by dropping bits: see `terms`.
    """

    a: DType
    b: DType

    def __post_init__(self) -> None:
        if not {self.a, self.b} <= _TYPES.keys() or _TYPES[self.a][1] != _TYPES[self.b][1]:
            raise UnsupportedError(
                f"mma.sync does not multiply {self.a} by {self.b}; A and B must both be bf16, f16, "
                "f32 (taken as tf32), fp8 or 8-bit integers"
            )

    @property
    def capability(self) -> int:
        """The least compute capability that has it."""
        return _TYPES[self.a][2]

    @property
    def k(self) -> int:
        """The elements of K that one instruction sums."""
        return K_BYTES * 8 // self.a.bits

    @property
    def sum_type(self) -> str:
        """The accumulator's type: `int32` for integers, and otherwise `float32`."""
        return "int32" if self.a.is_integer else "float32"

    @property
    def name(self) -> str:
        """The shape and types, as PTX spells them."""
        sums = "s32" if self.a.is_integer else "f32"
        return f"m16n8k{self.k}.row.col.{sums}.{_TYPES[self.a][0]}.{_TYPES[self.b][0]}.{sums}"

    def accumulator(self, columns: int, fill: Expr = 0) -> Registers:
        """A thread's share of 16 x `columns` sums. They lie as a warp's 16 rows of a wgmma's do,
        so `Fragments` and `Epilogue` take warp w to hold the rows from `w % 4 * 16` on."""
        return Registers(columns // 2, self.sum_type, fill)

    def multiply(
        self, acc: Registers, a: Sequence[Expr], b: Sequence[Expr], column: int = 0
    ) -> None:
        """One instruction for each 8 columns of B. `a` is four words, and `b` two for each.

            acc[:, column : column + 4 * len(b)] += a @ b

        Columns past the accumulator's are left out.
        """
        if len(a) != 4 or len(b) % 2 or column % 8 or acc.type != self.sum_type:
            raise InputError(f"mma.sync {self.name} needs whole fragments, and its accumulator()")
        sums = ptx.group(0, 4)
        text = f"mma.sync.aligned.{self.name} {sums}, {ptx.group(4, 4)}, {ptx.group(8, 2)}, {sums}"
        for i, first in zip(range(0, len(b), 2), range(column // 2, len(acc), 4), strict=False):
            ptx.run(text, *a, b[i], b[i + 1], updates=[acc[first + j] for j in range(4)])

    def terms(self, fragment: Sequence[Expr], exact: bool = False) -> list[list[Expr]]:
        """Fragments that add up to this one, the largest first. Only f32 changes: it is rounded
        to tf32 and, if `exact`, what that loses is a second term."""
        if self.a is not DType.F32:
            return [list(fragment)]
        if not exact:
            rounded = [ptx.value("uint32", "cvt.rna.tf32.f32 %0, %1", x) for x in fragment]
            return [list(Registers.of(rounded))]
        # The first term stays finite, so that an infinity is the second and not NaN. This takes
        # fewer instructions than cvt.rna.satfinite does.
        text = "{.reg .f32 x; min.f32 x, %1, 0f7F7FE000; max.f32 %0, x, 0fFF7FE000;}"
        finite = [ptx.value("uint32", text, x) for x in fragment]
        high = Registers.of([x + word(0x1000) & word(0xFFFFE000) for x in finite])
        rest = zip(fragment, high, strict=True)
        low = Registers.of([ptx.value("uint32", "sub.f32 %0, %1, %2", *pair) for pair in rest])
        return [list(high), list(low)]

    def multiply_terms(
        self,
        acc: Registers,
        a: Sequence[Sequence[Expr]],
        b: Sequence[Sequence[Expr]],
        column: int = 0,
    ) -> None:
        """`multiply` for the `terms` of A and B, without the product of their second ones.

        With two terms each this is 3xTF32, whose products are as good as those of f32. The tensor
        cores truncate each sum, so add a long one up in parts.
        """
        for x, y in [*((x, b[0]) for x in a[1:]), *((a[0], y) for y in b[1:]), (a[0], b[0])]:
            self.multiply(acc, x, y, column)


@dataclass(frozen=True)
class WarpTile:
    """`size` rows of A or columns of B, by `k`, at an `address` in shared memory.

    Its contiguous lines run along K, or along M or N if it is `transposed`, which a `type` of 8
    bits cannot be. They are swizzled, so that eight of them never meet in a bank.
    """

    address: Expr
    type: DType
    size: int
    k: int
    transposed: bool = False

    def __post_init__(self) -> None:
        if self.size % 16 or self.k * self.type.bits % (8 * K_BYTES):
            raise InputError(
                f"a warp's tile is a multiple of 16 rows or columns by {K_BYTES} bytes, "
                f"not {self.size} by {self.k} of {self.type}"
            )
        if self.transposed and self.type.bits == 8:
            raise UnsupportedError(f"a tile of {self.type} must be contiguous along K")

    @property
    def lines(self) -> int:
        """How many lines it has."""
        return self.k if self.transposed else self.size

    @property
    def width(self) -> int:
        """The bytes of a line."""
        return (self.size if self.transposed else self.k) * self.type.bits // 8

    def at(self, line: Expr, byte: Expr, lines: Expr = 0, bytes: Expr = 0) -> Expr:
        """The address of a byte of a line, moved on by a multiple of 8 `lines`, and by `bytes`
        that share no bit with `byte`. Keep constants in those two, to save registers."""
        panel = gcd(self.width, LINE)
        swizzle = line * panel // LINE % (panel // CHUNK) * CHUNK
        own = (byte // panel * self.lines + line) * panel + (byte % panel ^ swizzle)
        moved = (bytes // panel * self.lines + lines) * panel
        return self.address + (own ^ cast(bytes % panel, "int32")) + moved

    def load_a(self, grid: Grid, row: Expr, step: int) -> list[Expr]:
        """The fragment of the 16 rows from a multiple of 16 on, at a step along K."""
        if self.transposed and self.type.bits == 32:
            return self._gather(grid, row, step, [(0, 0), (8, 0), (0, 4), (8, 4)], 1)
        return self._load(grid, row, step, down=not self.transposed)

    def load_b(self, grid: Grid, column: Expr, step: int, paired: bool = False) -> list[Expr]:
        """The fragments of the 16 columns from a multiple of 16 on, at a step along K.

        `paired` is for an A of f32 that is an accumulator's sums 0, 2, 1 and 3 of 8 columns. A
        thread then gets two neighbours along K, and not two that lie four apart.
        """
        if self.type.bits != 32 or not (self.transposed or paired):
            return self._load(grid, column, step, down=self.transposed)
        places = [(n, k) for n in (0, 8) for k in (0, 1 if paired else 4)]
        return self._gather(grid, column, step, places, 1 + paired)

    def _load(self, grid: Grid, outer: Expr, step: int, down: bool) -> list[Expr]:
        """Four 8 x 8 matrices, of which the second lies `down` from the first or else beside it."""
        lane, words = grid.lane, Registers(4, "uint32")
        line, half = (lane % 16, lane // 16) if down else (lane % 8 + lane // 16 * 8, lane // 8 % 2)
        start = (step * 16, outer * 2) if self.transposed else (outer, step * K_BYTES)
        text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * self.transposed}.shared.b16"
        address = self.at(line, half * CHUNK, *start)
        ptx.run(f"{text} {ptx.group(0, 4)}, [%4]", address, writes=list(words))
        return list(words)

    def _gather(
        self, grid: Grid, outer: Expr, step: int, places: Sequence[tuple[int, int]], stride: int
    ) -> list[Expr]:
        """Words that lie so far along M or N, and along K, from the thread's first."""
        across, along = grid.lane // 4, grid.lane % 4 * stride
        addresses = (
            self.at(along + k, across * 4, step * 8, (outer + n) * 4)
            if self.transposed
            else self.at(across, (along + k) * 4, outer + n, step * K_BYTES)
            for n, k in places
        )
        return [grid.load("shared", address)[0] for address in addresses]
