"""Packed K groups: the values that one lane of an MMA instruction takes, in one 32-bit word."""

import operator
from collections.abc import Sequence
from functools import reduce

from tvm import tirx

from tilewright.dsl.cpu.codecs import bits_as, decode
from tilewright.dsl.cpu.memory import Buffer
from tilewright.dsl.expr import Expr, cast, index, type_of
from tilewright.targets.instructions import BF16, F16, HALF_TYPES, Mma, OperandType


def element_type(operand: OperandType) -> str:
    return "uint16" if operand in HALF_TYPES else f"{operand.kind}{operand.bits}"


def word_type(mma: Mma) -> str:
    return "int32" if mma.k_pack > 1 else element_type(mma.a)


def word_of(fields: Sequence[Expr], bits: int) -> Expr:
    """Integers of `bits` bits in one word, the first lowest."""
    if len(fields) == 1:
        return fields[0]
    mask = (1 << bits) - 1
    placed = ((cast(field, "int32") & mask) << bits * at for at, field in enumerate(fields))
    return reduce(operator.or_, placed)


def field_of(word: Expr, shift: Expr | int, bits: int, signed: bool = False) -> Expr:
    return (word << 32 - bits - shift) >> 32 - bits if signed else (word >> shift) & (1 << bits) - 1


def word_at(source: Buffer, at: Sequence[Expr], k_pack: int) -> Expr:
    """The word made of `k_pack` elements, from this one on, in a single load."""
    if k_pack == 1:
        return tirx.BufferLoad(source, list(at))
    run = tirx.Ramp(at[-1], index(1), k_pack)
    return tirx.reinterpret("int32", tirx.BufferLoad(source, [*at[:-1], run]))


def value_of(operand: OperandType, bits: Expr) -> Expr:
    """An operand's bits as a number of the accumulator's type."""
    if operand == BF16:
        return bits_as("float32", cast(bits, "int32") << 16)
    if operand == F16:
        return decode(HALF_TYPES[operand], bits)
    return bits if type_of(bits).startswith("float") else cast(bits, "int32")


def product(mma: Mma, a: Expr, b: Expr) -> Expr:
    """What an instruction adds to its accumulator for one packed K group of each operand."""
    if mma.k_pack == 1:
        return a * b

    def value(operand: OperandType, word: Expr, at: int) -> Expr:
        return value_of(
            operand, field_of(word, at * operand.bits, operand.bits, operand.kind == "int")
        )

    terms = (value(mma.a, a, at) * value(mma.b, b, at) for at in range(mma.k_pack))
    return reduce(operator.add, terms)
