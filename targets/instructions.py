"""The multiply-add instructions that a contraction can be built on, as plain data."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class OperandType(NamedTuple):
    """The form in which an instruction takes one operand."""

    kind: Literal["float", "int", "uint"]
    bits: int


F64, F32, BF16 = OperandType("float", 64), OperandType("float", 32), OperandType("float", 16)
S32, S16, S8, U8 = (
    OperandType("int", 32),
    OperandType("int", 16),
    OperandType("int", 8),
    OperandType("uint", 8),
)

TILE_REGISTERS = 8


@dataclass(frozen=True)
class Mma:
    """`total[row, lane] += left[row, word] . right[word, lane]`, over `rows` rows and `words`.

    A word is as wide as a total, and holds `depth` codes that follow each other along the sum.
    """

    name: str
    a: OperandType
    b: OperandType
    feature: str | None = None
    m: int = 1
    k_groups: int = 1

    @property
    def accumulator(self) -> OperandType:
        return OperandType("float" if self.a.kind == "float" else "int", max(32, self.a.bits))

    @property
    def k_pack(self) -> int:
        return self.accumulator.bits // self.a.bits

    @property
    def uses_tiles(self) -> bool:
        return self.m > 1


# The fastest first.
MMAS = {
    dot.name: dot
    for dot in (
        Mma("tdpbusd", U8, S8, "amx-int8", 16, 16),
        Mma("tdpbssd", S8, S8, "amx-int8", 16, 16),
        Mma("tdpbuud", U8, U8, "amx-int8", 16, 16),
        Mma("tdpbsud", S8, U8, "amx-int8", 16, 16),
        Mma("tdpbf16ps", BF16, BF16, "amx-bf16", 16, 16),
        Mma("vpdpbusd", U8, S8, "avx512vnni"),
        Mma("vdpbf16ps", BF16, BF16, "avx512bf16"),
        Mma("vpmaddwd", S16, S16, "avx2"),
        Mma("mla", S32, S32),
        Mma("fma", F32, F32),
        Mma("fma64", F64, F64),
    )
}
