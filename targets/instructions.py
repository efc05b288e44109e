"""The multiply-add instructions that a contraction can be built on, as plain data."""

from dataclasses import dataclass, replace
from math import gcd, lcm
from typing import Literal, NamedTuple, Self

from tilewright.problems.dtypes import DType
from tilewright.targets.target import Target


class OperandType(NamedTuple):
    """The form in which an instruction takes one operand."""

    kind: Literal["float", "int", "uint"]
    bits: int
    exponent: int = 8


F64, F32, BF16 = OperandType("float", 64), OperandType("float", 32), OperandType("float", 16)
F16 = OperandType("float", 16, exponent=5)
S32, S16, S8, U8 = (
    OperandType("int", 32),
    OperandType("int", 16),
    OperandType("int", 8),
    OperandType("uint", 8),
)

HALF_TYPES = {BF16: DType.BF16, F16: DType.F16}

TILE_REGISTERS = 8


@dataclass(frozen=True)
class Mma:
    """`accumulator[m, n] += a[m, k] . b[k, n]`, where `n` fills a vector register.

    A packed K group is `k_pack` values that follow each other along K, and is as wide as a sum.
    """

    name: str
    a: OperandType
    b: OperandType
    features: tuple[str, ...] = ()
    """A target has the instruction if it has any one of these, or if there are none."""
    m: int = 1
    k_groups: int = 1
    n: int = 0
    latency: int = 4
    """Cycles before a vector's sum can be added to again."""
    in_vectors: bool = False
    """Whether a tile lies in vector registers, where each column of B has its K groups together."""
    temporaries: int = 0
    """Registers for the product, where multiplying and adding are two instructions."""
    slow_with: str = ""
    """A feature that marks the cores on which later entries of `MMAS` outrun it."""
    x86_64: str = "{name} {a}, {b}, {c}"
    aarch64: str = "{name} {c}.4s, {a}.4s, {b}.4s"
    """The assembly that measures its peak: {c} accumulates, and {t} is a temporary."""

    def runs_on(self, target: Target) -> bool:
        return not self.features or not target.features.isdisjoint(self.features)

    def on(self, target: Target) -> Self:
        """With the `n` that it has on a target."""
        return replace(self, n=target.vector_bits // self.accumulator.bits)

    def compression(self, stored: DType, group: int) -> int:
        """How many packed K groups of B fit one word while its values keep their stored type.

        `group` is the run of K over which scales and zero points hold, or 0.
        """
        ratio = self.b.bits // stored.bits
        fits = ratio > 1 and group % lcm(ratio * self.k_pack, self.k) == 0
        return ratio if fits and self.accumulator.bits == 32 else 1

    @property
    def k(self) -> int:
        return self.k_pack * self.k_groups

    @property
    def accumulator(self) -> OperandType:
        return OperandType("float" if self.a.kind == "float" else "int", max(32, self.a.bits))

    @property
    def k_pack(self) -> int:
        return self.accumulator.bits // self.a.bits

    @property
    def uses_tiles(self) -> bool:
        """Whether it multiplies several rows at once, and takes both operands from memory."""
        return self.m > 1

    @property
    def has_tile_registers(self) -> bool:
        return self.uses_tiles and not self.in_vectors

    def most_rows(self, vectors: int, target: Target) -> int:
        """The height of the largest register tile that is so many vectors wide."""
        if self.has_tile_registers:  # a register for each sum, each vector of weights, and the rows
            return self.m * max(1, min((TILE_REGISTERS - 1 - vectors) // vectors, 4))
        spare = vectors * self.k_groups + 1 + self.temporaries
        return (target.registers - spare) // vectors // self.m * self.m


_THEN_ADD = " {a}, {b}, {t}; vpaddd {t}, {c}, {c}"
_BYTES, _HALVES = "{name} {c}.4s, {a}.16b, {b}.16b", "{name} {c}.4s, {a}.8h, {b}.8h"


def _two_by_two(name: str, a: OperandType, b: OperandType, feature: str, assembly: str) -> Mma:
    """A pair of Arm's instructions, of which each adds to 2 x 2 sums."""
    return Mma(name, a, b, (feature,), 2, 2, in_vectors=True, aarch64=f"{assembly}; {assembly}")


# The fastest first.
MMAS = {
    mma.name: mma
    for mma in (
        Mma("tdpbusd", U8, S8, ("amx-int8",), 16, 16),
        Mma("tdpbssd", S8, S8, ("amx-int8",), 16, 16),
        Mma("tdpbuud", U8, U8, ("amx-int8",), 16, 16),
        Mma("tdpbsud", S8, U8, ("amx-int8",), 16, 16),
        Mma("tdpbf16ps", BF16, BF16, ("amx-bf16",), 16, 16),
        Mma("tdpfp16ps", F16, F16, ("amx-fp16",), 16, 16),
        _two_by_two("usmmla", U8, S8, "i8mm", _BYTES),
        _two_by_two("smmla", S8, S8, "i8mm", _BYTES),
        _two_by_two("bfmmla", BF16, BF16, "bf16", _HALVES),
        Mma("sdot", S8, S8, ("dotprod",), aarch64=_BYTES),
        Mma("bfdot", BF16, BF16, ("bf16",), aarch64=_HALVES),
        # With its operands exchanged, a signed A needs no shift, and so B no sums of its columns.
        Mma(
            "vpdpbusd_ba",
            S8,
            U8,
            ("avx512vnni", "avxvnni"),
            x86_64="vpdpbusd {a}, {b}, {c}",
        ),
        Mma("vpdpbusd", U8, S8, ("avx512vnni", "avxvnni")),
        # Cores that have AMX run it at half the rate of two fma.
        Mma("vdpbf16ps", BF16, BF16, ("avx512bf16",), latency=6, slow_with="amx-bf16"),
        Mma("vpmaddwd", S16, S16, ("avx2",), temporaries=1, x86_64="vpmaddwd" + _THEN_ADD),
        Mma("mla", S32, S32, temporaries=1, x86_64="vpmulld" + _THEN_ADD),
        Mma(
            "fma",
            F32,
            F32,
            x86_64="vfmadd231ps {a}, {b}, {c}",
            aarch64="fmla {c}.4s, {a}.4s, {b}.4s",
        ),
        Mma(
            "fma64",
            F64,
            F64,
            x86_64="vfmadd231pd {a}, {b}, {c}",
            aarch64="fmla {c}.2d, {a}.2d, {b}.2d",
        ),
    )
}


def holds(half: DType, other: DType) -> bool:
    """Whether a 16-bit float has every value of another type."""
    return other is half or (other.bits <= 8 and (other is not DType.E8M0 or half is DType.BF16))


def mmas_for(
    target: Target, a: DType, b: DType, fpmath: str, scale_group: int = 0, zero_group: int = 0
) -> list[Mma]:
    """The instructions that give the declared result, the fastest first.

    Scales and zero points each stay the same over a group of K, which is 0 if they do over all.
    What changes at every step is applied to the operands instead of the sums.
    """
    group = gcd(*(run for run in (scale_group, zero_group) if run != 1))
    plain = 1 not in (scale_group, zero_group)

    def takes(mma: Mma) -> bool:
        if DType.F64 in (a, b):
            return mma.a == F64
        if a.is_integer and scale_group != 1:
            if mma.uses_tiles:
                return plain and [mma.a, mma.b] == [U8 if t is DType.U8 else S8 for t in (a, b)]
            if mma.b == U8:  # It pays where each short group would have sums of its own.
                return plain and a is DType.S8 and b.bits == 4 and group > 0
            return mma.accumulator.kind == "int" and (plain or mma.k_pack == 1)
        if own := HALF_TYPES.get(mma.a):
            # `any` means bf16, which has f32's range.
            relaxed = fpmath == own or (fpmath == "any" and own is DType.BF16)
            return plain and all(holds(own, t) or (t is DType.F32 and relaxed) for t in (a, b))
        return mma.a == F32

    present = (mma for mma in MMAS.values() if mma.runs_on(target))
    return [mma for mma in present if group % mma.k == 0 and takes(mma)]
