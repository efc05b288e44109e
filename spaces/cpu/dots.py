"""The multiply-add instructions that a contraction can be built on, as plain data."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Code(NamedTuple):
    """The form in which an instruction takes one operand."""

    kind: Literal["float", "int", "uint"]
    bits: int


F64, F32, BF16 = Code("float", 64), Code("float", 32), Code("float", 16)
S32, S16, S8, U8 = Code("int", 32), Code("int", 16), Code("int", 8), Code("uint", 8)

TILE_REGISTERS = 8


@dataclass(frozen=True)
class Dot:
    """`total[row, lane] += left[row, word] . right[word, lane]`, over `rows` rows and `words`.

    A word is as wide as a total, and holds `depth` codes that follow each other along the sum.
    """

    name: str
    left: Code
    right: Code
    feature: str | None = None
    rows: int = 1
    words: int = 1

    @property
    def total(self) -> Code:
        return Code("float" if self.left.kind == "float" else "int", max(32, self.left.bits))

    @property
    def depth(self) -> int:
        return self.total.bits // self.left.bits

    @property
    def on_tiles(self) -> bool:
        return self.rows > 1


# The fastest first.
DOTS = {
    dot.name: dot
    for dot in (
        Dot("tdpbusd", U8, S8, "amx-int8", 16, 16),
        Dot("tdpbssd", S8, S8, "amx-int8", 16, 16),
        Dot("tdpbuud", U8, U8, "amx-int8", 16, 16),
        Dot("tdpbsud", S8, U8, "amx-int8", 16, 16),
        Dot("tdpbf16ps", BF16, BF16, "amx-bf16", 16, 16),
        Dot("vpdpbusd", U8, S8, "avx512vnni"),
        Dot("vdpbf16ps", BF16, BF16, "avx512bf16"),
        Dot("vpmaddwd", S16, S16, "avx2"),
        Dot("mla", S32, S32),
        Dot("fma", F32, F32),
        Dot("fma64", F64, F64),
    )
}
