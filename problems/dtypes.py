"""Element types, under oneDNN's names."""

from enum import StrEnum

import ml_dtypes
import numpy as np


class DType(StrEnum):
    F64 = "f64"
    F32 = "f32"
    BF16 = "bf16"
    F16 = "f16"
    F8_E5M2 = "f8_e5m2"
    F8_E4M3 = "f8_e4m3"
    F4_E2M1 = "f4_e2m1"
    E8M0 = "e8m0"
    S64 = "s64"
    S32 = "s32"
    S8 = "s8"
    U8 = "u8"
    S4 = "s4"
    U4 = "u4"

    @property
    def numpy(self) -> np.dtype[np.generic]:
        return np.dtype(_NUMPY[self])

    @property
    def is_integer(self) -> bool:
        return self[0] in "su"

    @property
    def bits(self) -> int:
        """Width in a kernel's memory, where two 4-bit values share a byte, low nibble first."""
        return 4 if self in (DType.S4, DType.U4, DType.F4_E2M1) else 8 * self.numpy.itemsize

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type."""
        least = 0 if self[0] == "u" else -(1 << self.bits - 1)
        return least, least + (1 << self.bits) - 1


_NUMPY: dict[DType, type] = {
    DType.F64: np.float64,
    DType.F32: np.float32,
    DType.BF16: ml_dtypes.bfloat16,
    DType.F16: np.float16,
    DType.F8_E5M2: ml_dtypes.float8_e5m2,
    DType.F8_E4M3: ml_dtypes.float8_e4m3fn,
    DType.F4_E2M1: ml_dtypes.float4_e2m1fn,
    DType.E8M0: ml_dtypes.float8_e8m0fnu,
    DType.S64: np.int64,
    DType.S32: np.int32,
    DType.S8: np.int8,
    DType.U8: np.uint8,
    DType.S4: ml_dtypes.int4,
    DType.U4: ml_dtypes.uint4,
}
