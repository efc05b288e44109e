"""Between stored bits, held in 32-bit words, and the values of a declaration."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce

from tvm import tirx

from tilewright.dsl.expr import Expr, cast, type_of
from tilewright.dsl.gpu.grid import carrier
from tilewright.dsl.gpu.statements import bind, word
from tilewright.problems.dtypes import DType

PAIRED = (DType.BF16, DType.F16, DType.F8_E4M3, DType.F8_E5M2)


class Storage(ABC):
    """Every stored type, over the five conversions that a back end supplies."""

    def decode(self, type: DType, bits: Expr, position: Expr = 0) -> Expr:
        """The value of the element at a position in a word."""
        if type.bits == 64:
            return cast(bits, "uint64") if type.is_integer else bits
        bits, width = cast(bits, "uint32"), type.bits
        if type is DType.BF16:
            return self._float(bits & word(0xFFFF0000) if position else bits << word(16))
        shift = cast(position * width, "uint32")
        if type.is_integer and type.limits[0]:
            return cast(bits << word(32 - width) - shift, "int32") >> 32 - width
        raw = bits if width == 32 else bits >> shift & word((1 << width) - 1)
        match type:
            case DType.F32:
                return self._float(raw)
            case DType.F16:
                return self._half(raw)
            case DType.F8_E5M2:
                return self._half(raw << word(8))
            case DType.F8_E4M3:
                value = (
                    self._half((raw & word(0x80)) << word(8) | (raw & word(0x7F)) << word(7))
                    * 256.0
                )
                return tirx.Select(
                    raw & word(0x7F) == word(0x7F), self._float(word(0x7FC00000)), value
                )
            case DType.F4_E2M1:
                return (
                    self._half((raw & word(8)) << word(12) | (raw & word(7)) << word(9)) * 16384.0
                )
            case DType.E8M0:  # Values 0 and 255 take a mantissa bit, to be 2^-127 and NaN.
                special = cast((raw + word(1)) & word(0xFF) < word(2), "uint32") << word(22)
                return self._float(raw << word(23) | special)
        return cast(raw, "int32")

    def pack(self, type: DType, values: Sequence[Expr]) -> list[Expr]:
        """Values rounded to nearest, integers saturated, as words; the first lies lowest."""
        if type.bits == 64:
            return [cast(value, carrier(type)) for value in values]
        if type in PAIRED:
            reals = [bind(cast(value, "float32")) for value in values]
            pairs = zip(reals[::2], [*reals[1::2], cast(0, "float32")], strict=False)
            elements, width = [self._pair(type, *pair) for pair in pairs], 2 * type.bits
        else:
            elements, width = [self._encode(type, value) for value in values], type.bits
        per_word = 32 // width
        shifted = [raw << word(i % per_word * width) for i, raw in enumerate(elements)]
        groups = (shifted[i : i + per_word] for i in range(0, len(elements), per_word))
        return [bind(reduce(lambda a, b: a | b, group)) for group in groups]

    def _encode(self, type: DType, value: Expr) -> Expr:
        if type is DType.F32:
            return self._bits(cast(value, "float32"))
        if type_of(value).startswith("float"):
            value = self._whole(value)
        if type is DType.S32:
            return cast(value, "uint32")
        least, greatest = type.limits
        return cast(tirx.max(tirx.min(value, greatest), least), "uint32") & word(
            (1 << type.bits) - 1
        )

    @abstractmethod
    def _float(self, bits: Expr) -> Expr:
        """The float32 that has these bits."""

    @abstractmethod
    def _bits(self, value: Expr) -> Expr:
        """Those of a float32."""

    @abstractmethod
    def _half(self, bits: Expr) -> Expr:
        """The float16 in the low half of a word, as a float32."""

    @abstractmethod
    def _whole(self, value: Expr) -> Expr:
        """The nearest int32 to a float, saturated."""

    @abstractmethod
    def _pair(self, type: DType, low: Expr, high: Expr) -> Expr:
        """Two float32 values rounded to one of the `PAIRED` types, side by side in a word."""
