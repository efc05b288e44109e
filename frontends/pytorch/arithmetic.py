"""The rules for ATen's operations on single elements."""

from functools import partial
from typing import Any

import torch

from tilewright.frontends.graph.builder import Graph
from tilewright.frontends.graph.tensor import Operand, Tensor, floats, stored_as
from tilewright.frontends.pytorch.rules import LARGEST, OTHERS, POINTWISE, Rule, aten, require, rule
from tilewright.problems.dtypes import DType
from tilewright.problems.sizes import Size
from tilewright.problems.terms import COMPARISONS

BITWISE = {
    aten.bitwise_and.Tensor: "and",
    aten.bitwise_or.Tensor: "or",
    aten.bitwise_xor.Tensor: "xor",
    aten.bitwise_not.default: "not",
}
"""These are taken only on booleans."""


@rule(POINTWISE, aten._native_batch_norm_legit_no_training.default)
def _batch_norm(
    g: Graph, x: Tensor, scale: Tensor | None, shift: Tensor | None, *rest: Any
) -> Tensor:
    mean, variance, _, eps = rest
    return g.batch_norm(x, mean, variance, scale, shift, eps=eps)


@rule(POINTWISE, aten.cudnn_batch_norm.default)
def _cudnn_batch_norm(g: Graph, *arguments: Any) -> Tensor:
    require(not arguments[5], "a batch norm in training")
    return _batch_norm(g, *arguments[:5], *arguments[6:])


@rule(POINTWISE, aten.add.Tensor, aten.add.Scalar)
def add(g: Graph, x: Operand, y: Operand, alpha: float) -> Tensor:
    if not isinstance(y, Tensor):
        require(isinstance(y, Size) or abs(alpha * y) <= LARGEST, "a product beyond f32")
        return g.binary("add", x, alpha * y)
    if alpha in (1, -1):
        return g.binary("add" if alpha == 1 else "sub", x, y)
    wide = y if y.type.is_integer or y.type.bits > 16 else stored_as(y, DType.F32)
    return g.binary("add", x, g.binary("mul", wide, alpha))


@rule(POINTWISE, aten.sub.Tensor, aten.sub.Scalar)
def _sub(g: Graph, x: Operand, y: Operand, alpha: float) -> Tensor:
    return add(g, x, y, -alpha)


@rule(POINTWISE, aten.rsqrt.default)
def _rsqrt(g: Graph, x: Tensor) -> Tensor:
    return g.eltwise("pow", g.eltwise("sqrt", _real(x)), 1, -1)


@rule(POINTWISE, aten.pow.Tensor_Scalar)
def _pow(g: Graph, x: Tensor, exponent: float) -> Tensor:
    require(abs(exponent) <= 16, "so high a power")  # Our error grows with the exponent.
    require(not x.type.is_integer or isinstance(exponent, float), "a power of integers")
    return _rsqrt(g, x) if exponent == -0.5 else g.eltwise("pow", _real(x), 1, exponent)


@rule(POINTWISE, aten.leaky_relu.default)
def _leaky_relu(g: Graph, x: Tensor, slope: float) -> Tensor:
    require(slope, "a slope of 0")  # It makes NaN of -inf, and relu does not.
    return g.eltwise("relu", x, slope)


@rule(POINTWISE, aten._to_copy.default)
def _to(g: Graph, x: Tensor, dtype: torch.dtype | None, **_: object) -> Tensor:
    return x if dtype is None else g.cast(x, dtype)


@rule(POINTWISE, aten.clamp.default, aten.clamp.Tensor)
def _clamp(g: Graph, x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    x = x if low is None else g.binary("max", x, low)
    return x if high is None else g.binary("min", x, high)


@rule(OTHERS, aten.div.Tensor_mode, aten.div.Scalar_mode)
def _rounded_quotient(g: Graph, x: Tensor, y: Operand, rounding_mode: str | None) -> Tensor:
    return g.binary(
        {"floor": "floordiv", "trunc": "truncdiv"}.get(rounding_mode or "", "div"), x, y
    )


@rule(OTHERS, aten.elu.default)
def _elu(g: Graph, x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    require(input_scale == 1, "a scale of the input")
    return g.binary("mul", g.eltwise("elu", x, alpha), scale)


def _real(x: Tensor) -> Tensor:
    return stored_as(x, DType.F32) if x.type.is_integer else x


def _eltwise(alg: str, alpha: float = 0, beta: float = 0) -> Rule:
    return lambda g, x: g.eltwise(alg, _real(x), alpha, beta)


def _binary(alg: str) -> Rule:
    return lambda g, x, y: g.binary(alg, x, y)


def _compared(alg: str, g: Graph, x: Tensor, y: Operand) -> Tensor:
    """A number first takes the type of floats."""
    return g.compare(
        alg, x, y if isinstance(y, Tensor) or x.type.is_integer else g.full((), y, x.type)
    )


def _logical(alg: str, g: Graph, *operands: Tensor) -> Tensor:
    return g.logical(alg, *operands)


POINTWISE |= {
    aten.abs.default: lambda g, x: g.absolute(x),
    aten.cos.default: _eltwise("cos"),
    aten.sin.default: _eltwise("sin"),
    aten.erf.default: _eltwise("erf"),
    aten.reciprocal.default: _eltwise("pow", 1, -1),
    aten.rsub.Scalar: lambda g, x, y, alpha: add(g, y, x, -alpha),
    aten.isnan.default: Graph.isnan,
    aten.where.self: Graph.where,
    **dict.fromkeys(
        (aten.masked_fill.Scalar, aten.masked_fill.Tensor),
        lambda g, x, mask, value: g.where(mask, value, x),
    ),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), _binary("mul")),
    **dict.fromkeys((aten.div.Tensor, aten.div.Scalar), _binary("div")),
    aten.exp.default: _eltwise("exp"),
    aten.hardsigmoid.default: _eltwise("hardsigmoid", 1 / 6, 0.5),
    aten.hardswish.default: _eltwise("hardswish", 1 / 6, 0.5),
    aten.log.default: _eltwise("log"),
    aten.mish.default: _eltwise("mish"),
    aten.neg.default: lambda g, x: g.binary("mul", x, -1),
    aten.relu.default: lambda g, x: g.eltwise("relu", x),
    aten.sigmoid.default: _eltwise("logistic"),
    aten.silu.default: _eltwise("swish", 1),
    aten.sqrt.default: _eltwise("sqrt"),
    aten.tanh.default: _eltwise("tanh"),
    aten.gelu.default: lambda g, x, approximate: g.eltwise(
        "gelu_tanh" if approximate == "tanh" else "gelu_erf", x
    ),
    aten.hardtanh.default: lambda g, x, low, high: g.eltwise("clip", x, low, high),
    aten.maximum.default: _binary("max"),
    aten.minimum.default: _binary("min"),
}
for _alg in COMPARISONS:
    _packet = getattr(aten, _alg)
    POINTWISE[_packet.Tensor] = POINTWISE[_packet.Scalar] = partial(_compared, _alg)
for _target, _alg in BITWISE.items():
    POINTWISE[_target] = POINTWISE[getattr(aten, f"logical_{_alg}").default] = partial(
        _logical, _alg
    )

OTHERS |= {
    **dict.fromkeys((aten.remainder.Tensor, aten.remainder.Scalar), _binary("mod")),
    **dict.fromkeys((aten.fmod.Tensor, aten.fmod.Scalar), _binary("fmod")),
    aten.floor.default: lambda g, x: g.eltwise("floor", x),
    aten.ceil.default: lambda g, x: g.eltwise("ceil", x),
    aten.round.default: lambda g, x: g.eltwise("round", x),
    aten.pow.Scalar: _binary("power"),
    aten.pow.Tensor_Tensor: lambda g, x, y: g.binary("power", floats(x), y),
}
