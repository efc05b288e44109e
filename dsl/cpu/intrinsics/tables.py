"""Looking up each lane in a table of up to 16 floats that lies in registers."""

from tvm import tirx

from tilewright.dsl.cpu.intrinsics.operation import llvm, operation
from tilewright.dsl.expr import Expr
from tilewright.targets.target import Target

ENTRIES = 16


@operation("float32")
def look_up(position: Expr, *registers: Expr) -> Expr:
    """The entry at the last bits of a position, among the lanes of the registers in turn."""
    raise NotImplementedError("a table lies in registers only where `registers_for` says so")


def registers_for(bits: int, target: Target) -> int | None:
    """How many hold the table for codes of so many bits, if the target can look it up there."""
    ways = ((feature in target.features, lanes) for feature, lanes, _ in look_up.instructions)
    return -(-(1 << bits) // target.lanes) if (True, target.lanes) in ways else None


@look_up.instruction("avx512f", lanes=16)
def _vpermps(position: Expr, table: Expr) -> Expr:
    return llvm("x86.avx512.permvar.sf.512", "float32x16", table, position)


@look_up.instruction("avx2", lanes=8)
def _vpermps_by_halves(position: Expr, *halves: Expr) -> Expr:
    low, *high = (llvm("x86.avx2.permps", "float32x8", half, position) for half in halves)
    return tirx.Select(position << 28 < 0, high[0], low) if high else low


@look_up.instruction("neon", lanes=4)
def _tbl(position: Expr, *registers: Expr) -> Expr:
    """It looks up each of a float's four bytes."""
    places = (position & 4 * len(registers) - 1) * 0x04040404 + 0x03020100
    operands = (tirx.reinterpret("int8x16", each) for each in (*registers, places))
    found = llvm(f"aarch64.neon.tbl{len(registers)}", "int8x16", *operands)
    return tirx.reinterpret("float32x4", found)
