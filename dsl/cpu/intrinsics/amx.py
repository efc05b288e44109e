"""AMX: eight tile registers of 16 rows by 64 bytes, and the instructions that multiply them.

The sums of a register tile take the first registers, in the order in which they lie in their
buffer. The instructions name registers by constants, which the offset of a sum in its buffer
becomes once the loops over it are unrolled.

Operands share as few further registers as they can: while a core's other hardware thread is busy,
every register in use slows all tile instructions, and on an idle core more of them gain nothing.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from tvm import tirx

from tilewright.dsl.cpu.intrinsics.operation import llvm_helper
from tilewright.dsl.cpu.intrinsics.tensor import TensorIntrinsic
from tilewright.dsl.cpu.intrinsics.tiles import tile_product, tile_store, tile_zero
from tilewright.dsl.cpu.memory import Buffer, buffer
from tilewright.dsl.expr import Expr, Stmt, cast, index, sequence
from tilewright.targets.instructions import TILE_REGISTERS, Mma

SIDE = 16
ROW_BYTES = 64


# While a core's other hardware thread is busy, a tile instruction that comes within seven
# instructions of the last takes 1.6 times as long. On an idle core these no-ops cost nothing.
_gap = llvm_helper(
    "tile_gap",
    "void",
    f"""
define linkonce_odr void @tile_gap() alwaysinline {{
  call void asm sideeffect "{"nop;" * 8}", ""()
  ret void
}}""",
)


def _run(instruction: str, *operands: Expr) -> Stmt:
    call = tirx.call_llvm_intrin("void", f"llvm.x86.{instruction}", *operands)
    return sequence(tirx.Evaluate(call), tirx.Evaluate(_gap()))


def _register(number: Expr) -> Expr:
    return cast(number, "uint8")


def _place(tile: Buffer, element_bytes: int) -> tuple[Expr, Expr]:
    """The address and the row stride of a tile in memory."""
    first = tile[tuple(index(0) for _ in tile.shape)]
    return tirx.address_of(first), tile.strides[0] * element_bytes


def _configure() -> Stmt:
    """Palette 1, with every register at its full size."""
    fields = bytearray(64)
    fields[0] = 1
    fields[16 : 16 + 2 * TILE_REGISTERS : 2] = [ROW_BYTES] * TILE_REGISTERS
    fields[48 : 48 + TILE_REGISTERS] = [SIDE] * TILE_REGISTERS
    config = buffer([64], "uint8", "tile_config", "local")
    constants = tirx.Shuffle([tirx.const(byte, "uint8") for byte in fields], list(range(64)))
    fill = tirx.BufferStore(config, constants, [tirx.Ramp(index(0), index(1), 64)])
    return sequence(
        tirx.AllocBuffer(config), fill, _run("ldtilecfg", tirx.address_of(config[index(0)]))
    )


def _release() -> Stmt:
    return _run("tilerelease")


@dataclass(frozen=True)
class TileGrid:
    """`height` x `width` tiles of sums, walked row by row at each step.

    The operand that is `streaming`, if one is named, is loaded so that it leaves L1 first.
    """

    mma: Mma
    height: int
    width: int
    streaming: str = "none"

    @property
    def _name(self) -> str:
        return f"{self.mma.name}_{self.height}x{self.width}_{self.streaming}"

    def _load(self, operand: str) -> str:
        return "tileloaddt164" if operand == self.streaming else "tileloadd64"

    @cached_property
    def multiply(self) -> TensorIntrinsic:
        """Each operand tile is loaded just before the first product that needs it, and once."""
        mma = self.mma
        for_rows = self.height * self.width
        # Weights stay for the next row of the grid; with a single row they too can take turns.
        for_weights = self.width if self.height > 1 else 1

        def lowering(sums: Buffer, left: Buffer, right: Buffer) -> Stmt:
            number = sums.elem_offset // SIDE**2
            i, j = number // self.width, number % self.width
            a, b = _register(index(for_rows)), _register(for_rows + 1 + j % for_weights)
            load_left = _run(self._load("a"), a, *_place(left, mma.a.bits // 8))
            load_right = _run(self._load("b"), b, *_place(right, 4))
            return sequence(
                tirx.IfThenElse(tirx.EQ(j, index(0)), load_left, None),
                tirx.IfThenElse(tirx.EQ(i, index(0)), load_right, None),
                _run(mma.name, _register(number), a, b),
            )

        def zero(sums: Buffer) -> Stmt:
            return _run("tilezero", _register(sums.elem_offset // SIDE**2))

        def store(memory: Buffer, sums: Buffer) -> Stmt:
            return _run("tilestored64", _register(sums.elem_offset // SIDE**2), *_place(memory, 4))

        start, end = tile_zero(self._name, mma, zero), tile_store(self._name, mma, store)
        product = tile_product(self._name, mma, lowering, start, end)
        return replace(product, enter=_configure, leave=_release)
