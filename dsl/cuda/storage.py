"""The instructions that convert stored types."""

from tvm import tirx

from tilewright.dsl.cuda import ptx
from tilewright.dsl.expr import Expr, cast, type_of
from tilewright.dsl.gpu.statements import word
from tilewright.dsl.gpu.storage import Storage
from tilewright.problems.dtypes import DType

_PAIRS = {
    DType.BF16: "bf16x2",
    DType.F16: "f16x2",
    DType.F8_E4M3: "e4m3x2",
    DType.F8_E5M2: "e5m2x2",
}
_E5M2_OVERFLOW = 61440.0  # halfway from the greatest finite value to the next power of two


class _Ptx(Storage):
    def _float(self, bits: Expr) -> Expr:
        return ptx.value("float32", "mov.b32 %0, %1", bits)

    def _bits(self, value: Expr) -> Expr:
        return ptx.value("uint32", "mov.b32 %0, %1", value)

    def _half(self, bits: Expr) -> Expr:
        return ptx.value("float32", "cvt.f32.f16 %0, %1", cast(bits, "uint16"))

    def _whole(self, value: Expr) -> Expr:
        return ptx.value("int32", f"cvt.rni.s32.f{type_of(value)[-2:]} %0, %1", value)

    def _pair(self, type: DType, low: Expr, high: Expr) -> Expr:
        if type.bits == 16:
            return ptx.value("uint32", f"cvt.rn.{_PAIRS[type]}.f32 %0, %1, %2", high, low)
        text = f"cvt.rn.satfinite.{_PAIRS[type]}.f32 %0, %1, %2"
        elements = cast(ptx.value("uint16", text, high, low), "uint32")
        if type is DType.F8_E5M2:  # Infinity is the bit pattern after the one that it saturates at.
            for step, value in ((1, low), (256, high)):
                elements += tirx.Select(tirx.abs(value) >= _E5M2_OVERFLOW, word(step), word(0))
        return elements


PTX = _Ptx()
pack = PTX.pack
