"""AVX2, and the same instructions on 512 bits."""

from tvm import tirx

from tilewright.dsl.cpu.codecs import round_to_int32
from tilewright.dsl.cpu.intrinsics.operation import llvm
from tilewright.dsl.cpu.intrinsics.vector import mma_lowering
from tilewright.dsl.expr import Expr, lanes_of, type_of


@round_to_int32.instruction("avx2", lanes=8)
def _vcvtps2dq(x: Expr) -> Expr:
    return llvm("x86.avx.cvt.ps2dq.256", "int32x8", x)


@mma_lowering("vpmaddwd")
def _vpmaddwd(acc: Expr, a: Expr, b: Expr) -> Expr:
    """Exact for 8-bit values, where the byte form (vpmaddubsw) would saturate at 16 bits."""
    lanes = lanes_of(acc)
    name = {8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}[lanes]
    pairs = (tirx.reinterpret(f"int16x{2 * lanes}", words) for words in (a, b))
    return acc + llvm(name, type_of(acc), *pairs)
