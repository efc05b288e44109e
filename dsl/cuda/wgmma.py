"""Hopper's asynchronous matrix instruction: a warpgroup adds 64 x 32 bytes times 32 bytes x n."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tilewright.dsl.cuda import ptx
from tilewright.dsl.cuda.grid import Grid
from tilewright.dsl.cuda.tma import SharedTile
from tilewright.dsl.expr import Expr, cast
from tilewright.dsl.gpu.statements import Registers, bind
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.targets.cuda.hardware import LINE, SLAB

K_BYTES = 32
WARP_ROWS = 16

_FAMILIES = (
    {DType.BF16},
    {DType.F16},
    {DType.F32},
    {DType.F8_E4M3, DType.F8_E5M2},
    {DType.S8, DType.U8},
)
_NAMES = {DType.F32: "tf32", DType.F8_E4M3: "e4m3", DType.F8_E5M2: "e5m2"}
# A descriptor's upper word: 128-byte swizzling, and 1024 bytes from eight lines to the next.
_UPPER = 1 << 30 | 8 * LINE >> 4


class Descriptor:
    """A tile in shared memory as wgmma reads it: `size` rows of A or columns of B, by `k`."""

    def __init__(
        self, tile: SharedTile, type: DType, transposed: bool = False, first: Expr = 0
    ) -> None:
        """`first` is the row of A, or the column of B, to count from."""
        self._tile, self._itemsize, self.transposed = tile, type.bits // 8, transposed
        along, across = tile.width // self._itemsize, tile.lines
        self.size, self.k = (along, across) if transposed else (across, along)
        self.type = type
        start = (tile.address & 0x3FFFF) + self._offset(first, 0)
        self._lower = bind((start >> 4) + ((tile.lines * LINE >> 4 if transposed else 1) << 16))

    def _at(self, outer: int, step: int) -> Expr:
        """The descriptor's lower word for a row or column, and a step along the sum."""
        return self._lower + (self._offset(outer, step * K_BYTES) >> 4)

    def _offset(self, outer: Expr, k_bytes: int) -> Expr:
        if self.transposed:
            return self._tile.offset(k_bytes // self._itemsize, outer * self._itemsize)
        return self._tile.offset(outer, k_bytes)


@dataclass(frozen=True)
class Wgmma:
    """Hopper's asynchronous matrix instruction, which `Loops.wgmma` gives.

    The 128 threads of a warpgroup issue it together, to add 64 x `k` of type `a` times `k` x `n` of
    type `b` to an accumulator in their registers.
    """

    a: DType
    b: DType
    n: int

    def __post_init__(self) -> None:
        if not any({self.a, self.b} <= family for family in _FAMILIES):
            raise UnsupportedError(
                f"wgmma does not multiply {self.a} by {self.b}; A and B must both be bf16, f16, "
                "f32 (taken as tf32), fp8 or 8-bit integers"
            )
        step = 16 if self.a.is_integer and self.n > 32 else 8
        if not 0 < self.n <= 256 or self.n % step:
            raise UnsupportedError(
                f"wgmma takes tiles whose width is a multiple of {step} up to 256, not {self.n}"
            )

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
        types = ".".join(_NAMES.get(type, type) for type in (self.a, self.b))
        return f"m64n{self.n}k{self.k}.{'s32' if self.a.is_integer else 'f32'}.{types}"

    def accumulator(self, fill: Expr = None) -> Registers:
        """A thread's share of 64 x `n` sums. `fragment_position` says which they are."""
        return Registers(self.n // 2, self.sum_type, fill)

    def multiply(
        self,
        acc: Registers,
        a: Descriptor | Sequence[Expr],
        b: Descriptor,
        step: int,
        row: int = 0,
        fresh: bool | Expr = False,
    ) -> None:
        """Start one instruction, within a `group`, on tiles in shared memory.

            acc += a[row : row + 64, step * k : (step + 1) * k] @ b[step * k : (step + 1) * k, :n]

        If `fresh`, the product replaces the sums; that may be a condition on the GPU. `a` may
        instead be four words in registers, laid out as 16 columns of an accumulator are.
        """
        for name, tile, type, end in (("A", a, self.a, row + SLAB), ("B", b, self.b, self.n)):
            if isinstance(tile, Descriptor) and (
                tile.type is not type or end > tile.size or (step + 1) * self.k > tile.k
            ):
                raise InputError(
                    f"this wgmma reads {end} x {(step + 1) * self.k} of {type} from the tile of "
                    f"{name}, which has {tile.size} x {tile.k} of {tile.type}"
                )
        if (len(acc), acc.type) != (self.n // 2, self.sum_type):
            raise InputError(f"wgmma {self.name} needs the registers that its accumulator() gives")
        count, shared = len(acc), isinstance(a, Descriptor)
        inputs = [
            b._at(0, step),
            *([a._at(row, step)] if isinstance(a, Descriptor) else a),
        ]
        text = f".reg .b64 a, b; mov.b64 b, {{%{count}, {_UPPER}}}; "
        text += f"mov.b64 a, {{%{count + 1}, {_UPPER}}}; " if shared else ""
        operands = [ptx.group(0, count), "a" if shared else ptx.group(count + 1, 4), "b"]
        adds = str(int(not fresh)) if isinstance(fresh, bool) else "p"
        if adds == "p":
            text += f".reg .pred p; setp.eq.s32 p, %{count + len(inputs)}, 0; "
            inputs.append(cast(fresh, "int32"))
        operands += [adds, *([] if self.a.is_integer else ["1", "1"])]
        if self.a.bits == 16:
            operands += [str(int(x.transposed)) for x in (a, b) if isinstance(x, Descriptor)]
        text = f"{{{text}wgmma.mma_async.sync.aligned.{self.name} {', '.join(operands)};}}"
        ptx.run(text, *inputs, **{"writes" if adds == "0" else "updates": list(acc)})

    @contextmanager
    def group(self, *used: Registers) -> Iterator[None]:
        """Issue the body's instructions as one group, which `wait` counts.

            with mma.group(acc): ...    ->  wgmma.fence; ...; wgmma.commit_group;

        `used` are the registers among their operands that other instructions touched last.
        """
        _pin(used)
        ptx.run("wgmma.fence.sync.aligned")
        yield
        ptx.run("wgmma.commit_group.sync.aligned")

    def wait(self, pending: int, *finished: Registers) -> None:
        """Wait until at most `pending` groups are under way. Then `finished` may be used."""
        ptx.run(f"wgmma.wait_group.sync.aligned {pending}")
        _pin(finished)


def _pin(registers: Sequence[Registers]) -> None:
    """Keep the compiler from moving uses of these past this point."""
    for each in registers:
        ptx.run("", updates=list(each))


def fragment_origin(grid: Grid) -> tuple[Expr, Expr]:
    """The row and column, within its warpgroup's 64 rows, of a thread's first sum."""
    return bind(grid.warp % 4 * WARP_ROWS + grid.lane // 4), bind(grid.lane % 4 * 2)


def fragment_position(index: int) -> tuple[int, int]:
    """How many rows and columns a thread's sum number `index` lies from its first."""
    return index // 2 % 2 * 8, index // 4 * 8 + index % 2
