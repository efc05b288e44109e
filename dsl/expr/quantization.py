"""Quantization, for every primitive: a stored value `q` means `scale * (q - zero point)`."""

from collections.abc import Mapping, Sequence

from tilewright.dsl.expr import Expr, Tensor, broadcast, cast, compute, read, shape_of, type_of


def real(value: Expr) -> Expr:
    """An integer as float32; a float as it is."""
    return cast(value, "float32") if type_of(value) == "int32" else value


def dequantized(inputs: Mapping[str, Tensor], name: str) -> Tensor:
    """The values that an argument stands for. Without a scale, integers stay integers."""
    quantized = inputs[name]
    scales, zeros = inputs.get(f"{name}_scales"), inputs.get(f"{name}_zero_points")
    if scales is None and zeros is None:
        return quantized
    shape = shape_of(quantized)

    def value(*at: Expr) -> Expr:
        x = read(quantized, *at)
        if zeros is not None:
            x = x - cast(broadcast(zeros, shape, at), type_of(x))
        return x if scales is None else real(x) * broadcast(scales, shape, at)

    return compute(shape, value, f"{name}_values")


def quantized(
    inputs: Mapping[str, Tensor], name: str, value: Expr, shape: Sequence[int], at: Sequence[Expr]
) -> Expr:
    """What to store in output `name` for a value, short of rounding it."""
    if (scales := inputs.get(f"{name}_scales")) is not None:
        value = real(value) / broadcast(scales, shape, at)
    if (zeros := inputs.get(f"{name}_zero_points")) is not None:
        value = real(value) + real(broadcast(zeros, shape, at))
    return value
