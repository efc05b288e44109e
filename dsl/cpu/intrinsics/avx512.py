"""AVX-512, with its VNNI and BF16 extensions."""

import numpy as np
from tvm import tirx

from tilewright.dsl.cpu.codecs import round_to_bf16, round_to_int32, widen_bf16
from tilewright.dsl.cpu.intrinsics.nibbles import NIBBLES_TO_BF16
from tilewright.dsl.cpu.intrinsics.operation import join, llvm, llvm_helper
from tilewright.dsl.cpu.intrinsics.vector import mma_lowering
from tilewright.dsl.cpu.math import times_power_of_two
from tilewright.dsl.expr import Expr, lanes_of, let
from tilewright.problems.dtypes import DType


@mma_lowering("vpdpbusd")
def _vpdpbusd(acc: Expr, a: Expr, b: Expr) -> Expr:
    """LLVM has one name for both encodings, and takes VEX where the target has only that."""
    lanes = lanes_of(acc)
    values = (tirx.reinterpret(f"int8x{4 * lanes}", words) for words in (a, b))
    return llvm(f"x86.avx512.vpdpbusd.{32 * lanes}", f"int32x{lanes}", acc, *values)


mma_lowering("vpdpbusd_ba")(lambda acc, a, b: _vpdpbusd(acc, b, a))

# TVM has no bfloat vectors to give LLVM, so the pairs travel as integers.
mma_lowering("vdpbf16ps")(
    llvm_helper(
        "vdpbf16ps",
        "float32x16",
        """
define linkonce_odr <16 x float> @vdpbf16ps(<16 x float> %c, <16 x i32> %a, <16 x i32> %b) {
  %left = bitcast <16 x i32> %a to <32 x bfloat>
  %right = bitcast <16 x i32> %b to <32 x bfloat>
  %sum = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
      <16 x float> %c, <32 x bfloat> %left, <32 x bfloat> %right)
  ret <16 x float> %sum
}""",
    )
)

# Unlike the portable form, these instructions take denormals for zero.
round_to_bf16.instruction("avx512bf16", lanes=32)(
    llvm_helper(
        "vcvtne2ps2bf16",
        "uint16x32",
        """
define linkonce_odr <32 x i16> @vcvtne2ps2bf16(<32 x float> %x) alwaysinline {
  %low = call <16 x float> @llvm.vector.extract.v16f32.v32f32(<32 x float> %x, i64 0)
  %high = call <16 x float> @llvm.vector.extract.v16f32.v32f32(<32 x float> %x, i64 16)
  %rounded = call <32 x bfloat> @llvm.x86.avx512bf16.cvtne2ps2bf16.512(
      <16 x float> %high, <16 x float> %low)
  %bits = bitcast <32 x bfloat> %rounded to <32 x i16>
  ret <32 x i16> %bits
}""",
    )
)
round_to_bf16.instruction("avx512bf16", lanes=16)(
    llvm_helper(
        "vcvtneps2bf16",
        "uint16x16",
        """
define linkonce_odr <16 x i16> @vcvtneps2bf16(<16 x float> %x) {
  %rounded = call <16 x bfloat> @llvm.x86.avx512bf16.cvtneps2bf16.512(<16 x float> %x)
  %bits = bitcast <16 x bfloat> %rounded to <16 x i16>
  ret <16 x i16> %bits
}""",
    )
)


@widen_bf16.instruction("avx512bw", lanes=32)
def _interleave_zeros(bits: Expr) -> Expr:
    """One permutation for each half, where widening and shifting would be two instructions."""
    zeros = tirx.Broadcast(tirx.const(0, "uint16"), 32)
    halves = ([32 + at + i // 2 if i % 2 else 0 for i in range(32)] for at in (0, 16))
    return let(
        bits,
        lambda x: join(
            [tirx.reinterpret("float32x16", tirx.Shuffle([zeros, x], h)) for h in halves]
        ),
    )


@round_to_int32.instruction("avx512f", lanes=16)
def _vcvtps2dq(x: Expr) -> Expr:
    unused = tirx.Broadcast(tirx.const(0, "int32"), 16)
    every_lane, current_rounding = tirx.const(-1, "int16"), tirx.const(4, "int32")
    return llvm("x86.avx512.mask.cvtps2dq.512", "int32x16", x, unused, every_lane, current_rounding)


@times_power_of_two.instruction("avx512f", lanes=16)
def _vscalefps(x: Expr, n: Expr) -> Expr:
    every_lane, current_rounding = tirx.const(-1, "int16"), tirx.const(4, "int32")
    return llvm(
        "x86.avx512.mask.scalef.ps.512", "float32x16", x, n, x, every_lane, current_rounding
    )


def _look_up_nibbles(type: DType) -> None:
    values = np.arange(16, dtype=np.uint8).view(type.numpy).astype(DType.BF16.numpy)
    # vpermw reads five bits of each index, so the table stands twice and no mask is needed.
    table = [tirx.const(int(bits), "int16") for bits in np.tile(values.view(np.int16), 2)]

    @NIBBLES_TO_BF16[type].instruction("avx512bw", lanes=16)
    def vpermw(words: Expr) -> Expr:
        indices = tirx.reinterpret("int16x32", words)
        found = llvm(
            "x86.avx512.permvar.hi.512", "int16x32", tirx.Shuffle(table, list(range(32))), indices
        )
        return tirx.reinterpret("int32x16", found)


for _type in NIBBLES_TO_BF16:
    _look_up_nibbles(_type)
