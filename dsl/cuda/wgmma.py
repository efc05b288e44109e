"""Hopper's asynchronous matrix instruction: a warpgroup adds 64 x 32 bytes times 32 bytes x n."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tilewright.dsl.cuda import ptx
from tilewright.dsl.cuda.grid import Grid
from tilewright.dsl.cuda.ir import Registers, let
from tilewright.dsl.cuda.tma import Tile
from tilewright.dsl.expr import Expr
from tilewright.problems.dtypes import DType
from tilewright.targets.cuda.hardware import LINE

DEPTH_BYTES = 32
WARP_ROWS = 16

_NAMES = {DType.F32: "tf32", DType.F8_E4M3: "e4m3", DType.F8_E5M2: "e5m2"}
# A descriptor's upper word: 128-byte swizzling, and 1024 bytes from eight lines to the next.
_UPPER = 1 << 30 | 8 * LINE >> 4


class Descriptor:
    """A tile as wgmma reads it. Its lines run along the sum or, if `transposed`, across it."""

    def __init__(self, tile: Tile, type: DType, transposed: bool = False, first: Expr = 0) -> None:
        """`first` is the row (of a left operand) or column (of a right one) to count from."""
        self._tile, self._itemsize, self.transposed = tile, type.bits // 8, transposed
        start = (tile.address & 0x3FFFF) + self._offset(first, 0)
        self._lower = let((start >> 4) + ((tile.lines * LINE >> 4 if transposed else 1) << 16))

    def at(self, outer: int, step: int) -> Expr:
        """The descriptor's lower word for a row or column, and a step along the sum."""
        return self._lower + (self._offset(outer, step * DEPTH_BYTES) >> 4)

    def _offset(self, outer: Expr, depth_bytes: int) -> Expr:
        if self.transposed:
            return self._tile.offset(depth_bytes // self._itemsize, outer * self._itemsize)
        return self._tile.offset(outer, depth_bytes)


@dataclass(frozen=True)
class Atom:
    """The instruction for two operand types and a number of columns."""

    left: DType
    right: DType
    columns: int

    @property
    def sum_type(self) -> str:
        return "int32" if self.left.is_integer else "float32"

    @property
    def name(self) -> str:
        types = ".".join(_NAMES.get(type, type) for type in (self.left, self.right))
        depth = DEPTH_BYTES * 8 // self.left.bits
        return f"m64n{self.columns}k{depth}.{'s32' if self.left.is_integer else 'f32'}.{types}"

    def sums(self, fill: Expr = None) -> Registers:
        """A thread's share of 64 x `columns` sums; `position` says which they are."""
        return Registers(self.columns // 2, self.sum_type, fill)

    def multiply(
        self,
        sums: Registers,
        left: Descriptor | Sequence[Expr],
        right: Descriptor,
        step: int,
        row: int = 0,
        fresh: bool = False,
    ) -> None:
        """Start adding one step's product to the sums or, if `fresh`, replacing them with it.

        `left` is in shared memory, or four words laid out as 16 columns of sums are.
        """
        count, shared = len(sums), isinstance(left, Descriptor)
        inputs = [
            right.at(0, step),
            *([left.at(row, step)] if isinstance(left, Descriptor) else left),
        ]
        text = f".reg .b64 a, b; mov.b64 b, {{%{count}, {_UPPER}}}; "
        text += f"mov.b64 a, {{%{count + 1}, {_UPPER}}}; " if shared else ""
        operands = [ptx.group(0, count), "a" if shared else ptx.group(count + 1, 4), "b"]
        operands += [str(int(not fresh)), *([] if self.left.is_integer else ["1", "1"])]
        if self.left.bits == 16:
            operands += [str(int(x.transposed)) for x in (left, right) if isinstance(x, Descriptor)]
        text = f"{{{text}wgmma.mma_async.sync.aligned.{self.name} {', '.join(operands)};}}"
        ptx.run(text, *inputs, **{"writes" if fresh else "updates": list(sums)})


@contextmanager
def batch(*used: Registers) -> Iterator[None]:
    """Instructions that `wait` counts as one. `used` were last touched by other instructions."""
    _pin(used)
    ptx.run("wgmma.fence.sync.aligned")
    yield
    ptx.run("wgmma.commit_group.sync.aligned")


def wait(pending: int, *finished: Registers) -> None:
    """Until at most `pending` batches are under way, after which `finished` may be used."""
    ptx.run(f"wgmma.wait_group.sync.aligned {pending}")
    _pin(finished)


def _pin(registers: Sequence[Registers]) -> None:
    """Keep the compiler from moving uses of these past this point."""
    for each in registers:
        ptx.run("", updates=list(each))


def origin(grid: Grid) -> tuple[Expr, Expr]:
    """The row and column, within its warpgroup's 64 rows, of a thread's first sum."""
    return let(grid.warp % 4 * WARP_ROWS + grid.lane // 4), let(grid.lane % 4 * 2)


def position(index: int) -> tuple[int, int]:
    """How many rows and columns a thread's sum lies from its first."""
    return index // 2 % 2 * 8, index // 4 * 8 + index % 2
