"""Between an element's bits and its value. Narrow floats travel as unsigned integers."""

from tvm import tirx

from tilewright.dsl.cpu.intrinsics.operation import operation
from tilewright.dsl.expr import Expr, cast, let, retyped, type_of
from tilewright.problems.dtypes import DType


def carrier(type: DType) -> str:
    """The machine type that holds an element; a 4-bit one lies in the low half of a byte."""
    if type in (DType.F32, DType.F64):
        return f"float{type.bits}"
    return f"int{type.bits}" if type[0] == "s" and type.bits >= 8 else f"uint{max(type.bits, 8)}"


def bits_as(type: str, value: Expr) -> Expr:
    """The same bits under another element type of equal width."""
    type = retyped(value, type)
    return value if type_of(value) == type else tirx.reinterpret(type, value)


def _half(bits: Expr) -> Expr:
    return cast(bits_as("float16", cast(bits, "uint16")), "float32")


@operation("float32")
def widen_bf16(bits: Expr) -> Expr:
    return bits_as("float32", cast(bits, "int32") << 16)


def decode(type: DType, bits: Expr) -> Expr:
    """The value of an element, given as any integer with nothing above the element's bits."""
    if type in (DType.F32, DType.F64):
        return bits
    if type is DType.S64:
        return cast(bits, "uint64")
    if type is DType.F16:
        return _half(bits)
    if type is DType.BF16 and type_of(bits) == "uint16":
        return widen_bf16(bits)
    x = cast(bits, "int32")
    match type:
        case DType.BF16:
            return bits_as("float32", x << 16)
        case DType.F8_E5M2:
            return _half(x << 8)
        case DType.F8_E4M3:
            # Adding 1 to the one NaN pattern carries into the exponent's fifth bit.
            def widen(x: Expr) -> Expr:
                return ((x & 0x80) << 8) | ((x & 0x7F) << 7) | ((((x & 0x7F) + 1) & 0x80) << 7)

            return _half(let(x, widen)) * 256.0
        case DType.F4_E2M1:
            return _half(let(x, lambda x: ((x & 8) << 12) | ((x & 7) << 9))) * 2.0**14
        case DType.E8M0:
            # 0 is the denormal 2^-127 and 255 is NaN: both set the top bit of the fraction.
            def power(x: Expr) -> Expr:
                return (x << 23) | tirx.Select(((x + 1) & 0xFE) == 0, 1 << 22, 0)

            return bits_as("float32", let(x, power))
        case DType.S4:
            return (x << 28) >> 28
        case DType.S8:
            return x if type_of(bits) == "int8" else (x << 24) >> 24
    return x


@operation("uint16")
def round_to_bf16(x: Expr) -> Expr:
    def rounded(bits: Expr) -> Expr:
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return tirx.Select(tirx.isnan(x), (bits >> 16) | 0x40, nearest)

    return cast(let(bits_as("uint32", x), rounded), "uint16")


def _round_to_minifloat(x: Expr, exponent: int, fraction: int, overflow: int, nan: int) -> Expr:
    """Round to nearest even; magnitudes too large for the format give the code `overflow`."""
    bias, dropped = 2 ** (exponent - 1) - 1, 23 - fraction
    # Adding a power of two leaves a denormal's code, rounded, in the last bits of the sum.
    shifter = 2.0 ** (1 - bias + dropped)

    def code(size: Expr) -> Expr:
        normal = (size + (2 ** (dropped - 1) - 1) + ((size >> dropped) & 1)) >> dropped
        normal = tirx.Min(normal - ((127 - bias) << fraction), overflow)
        denormal = bits_as("int32", tirx.abs(x) + shifter) & 0xFF
        finite = tirx.Select(tirx.abs(x) < 2.0 ** (1 - bias), denormal, normal)
        return tirx.Select(tirx.isnan(x), nan, finite)

    sign = ((bits_as("int32", x) >> 31) & 1) << (exponent + fraction)
    return cast(sign | let(bits_as("int32", tirx.abs(x)), code), "uint8")


@operation("int32")
def round_to_int32(x: Expr) -> Expr:
    return cast(tirx.nearbyint(x), "int32")


def _saturate(type: DType, x: Expr) -> Expr:
    least, greatest = type.limits
    if type_of(x) == "int32":
        return x if type.bits >= 32 else tirx.Min(tirx.Max(x, least), greatest)
    least, greatest = max(least, -(2**31)), min(greatest, 2**31 - 1)

    def limit(value: float) -> Expr:
        return tirx.const(value, type_of(x))

    is_double = type_of(x).startswith("float64")
    within = tirx.Min(tirx.Max(x, limit(least)), limit(greatest))
    whole = round_to_int32.meaning(within) if is_double else round_to_int32(within)
    # 2^31 - 1 is not a float32, and rounds to a value that the conversion cannot take.
    return tirx.Select(x >= limit(greatest), greatest, whole) if type.bits >= 32 else whole


def encode(type: DType, value: Expr) -> Expr:
    """The bits of the nearest element, ties to even. Integers saturate."""
    if type is DType.S64:
        return cast(value, "int64")
    if type.is_integer:
        whole = let(value, lambda x: _saturate(type, x))
        return cast(whole & 15 if type.bits == 4 else whole, carrier(type))
    if type is DType.F64:
        return cast(value, "float64")
    value = cast(value, "float32")
    match type:
        case DType.BF16:
            return round_to_bf16(value)
        case DType.F16:
            return bits_as("uint16", cast(value, "float16"))
        case DType.F8_E5M2:
            return let(value, lambda x: _round_to_minifloat(x, 5, 2, overflow=0x7C, nan=0x7E))
        case DType.F8_E4M3:
            return let(value, lambda x: _round_to_minifloat(x, 4, 3, overflow=0x7F, nan=0x7F))
        case DType.F4_E2M1:
            return let(value, lambda x: _round_to_minifloat(x, 2, 1, overflow=7, nan=7))
        case DType.E8M0:
            return cast((bits_as("uint32", value) >> 23) & 0xFF, "uint8")
    return value
