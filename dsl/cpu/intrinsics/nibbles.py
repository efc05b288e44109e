"""Decoding two 4-bit weights into a word of bf16 operands."""

from tilewright.dsl.cpu.codecs import bits_as, decode
from tilewright.dsl.cpu.intrinsics.operation import Operation, operation
from tilewright.dsl.cpu.intrinsics.words import field_of
from tilewright.dsl.expr import Expr, cast
from tilewright.problems.dtypes import DType


def to_bf16_pair(type: DType, word: Expr) -> Expr:
    """The lowest value of each half of a word, as bf16. Exact for types of 8 bits or fewer."""
    values = (decode(type, field_of(word, shift, type.bits)) for shift in (0, 16))
    low, high = (bits_as("uint32", cast(value, "float32")) for value in values)
    if not type.is_integer:  # a NaN may have low bits set
        high = high >> 16 << 16
    return bits_as("int32", high | low >> 16)


def _decoder(type: DType) -> Operation:
    return operation("int32", f"{type}_to_bf16")(lambda word: to_bf16_pair(type, word))


NIBBLES_TO_BF16 = {type: _decoder(type) for type in (DType.S4, DType.U4, DType.F4_E2M1)}
