"""Converting stored types, with no extension for 16-bit or 8-bit floats."""

from tilewright.dsl.cpu import codecs
from tilewright.dsl.expr import Expr, cast
from tilewright.dsl.gpu.statements import word
from tilewright.dsl.gpu.storage import Storage
from tilewright.dsl.opencl.builtins import bits_as, value
from tilewright.problems.dtypes import DType


class PlainStorage(Storage):
    def _float(self, bits: Expr) -> Expr:
        return bits_as("float32", bits)

    def _bits(self, x: Expr) -> Expr:
        return bits_as("uint32", x)

    def _half(self, bits: Expr) -> Expr:
        return value("float32", "tw_from_half", cast(bits, "uint16"))

    def _whole(self, x: Expr) -> Expr:
        return value("int32", "convert_int_sat_rte", x)

    def _pair(self, type: DType, low: Expr, high: Expr) -> Expr:
        low, high = (cast(_rounded(type, x), "uint32") for x in (low, high))
        return low | high << word(type.bits)


def _rounded(type: DType, x: Expr) -> Expr:
    if type is DType.F16:
        return value("uint16", "tw_to_half", x)
    return codecs.round_to_bf16.meaning(x) if type is DType.BF16 else codecs.encode(type, x)
