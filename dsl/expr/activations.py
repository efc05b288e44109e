"""oneDNN's eltwise algorithms as expressions. NaN passes through each of them.

Transcendentals are ordinary calls, which each back end lowers in its own way. `Min` and `Max`
return their second operand where either is NaN, so the constant comes first.
"""

import math
from collections.abc import Callable

from tvm import tirx

from tilewright.dsl.expr import Expr, cast, let, type_of


def _like(x: Expr, value: float) -> Expr:
    return tirx.const(value, type_of(x))


def _times(factor: float, x: Expr) -> Expr:
    # The * operator would fold 0 * x to 0, losing NaN and infinity.
    return x if factor == 1 else tirx.Mul(_like(x, factor), x)


def _clip(x: Expr, low: float, high: float) -> Expr:
    return tirx.Min(_like(x, high), tirx.Max(_like(x, low), x))


def _relu(x: Expr, slope: float) -> Expr:
    return tirx.Select(x > 0, x, _times(slope, x)) if slope else tirx.Max(_like(x, 0), x)


def _gated(x: Expr, gate: Expr) -> Expr:
    """x * sigmoid(gate)."""
    return x / (1.0 + tirx.exp(-gate))


def _softplus(x: Expr) -> Expr:
    return let(x, lambda x: tirx.Max(_like(x, 0), x) + tirx.log1p(tirx.exp(-tirx.abs(x))))


def _elu(x: Expr, alpha: float) -> Expr:
    # e^x - 1 = 2t / (1 - t) with t = tanh(x / 2), which does not cancel near zero.
    below = let(tirx.tanh(x * 0.5), lambda t: _times(2 * alpha, t / (1.0 - t)))
    return tirx.Select(x > 0, x, below)


def _mish(x: Expr) -> Expr:
    # tanh(softplus(x)) = n / (n + 2) with n = e^x (e^x + 2); past 20 that is 1.
    n = let(tirx.exp(tirx.Min(_like(x, 20), x)), lambda e: e * (e + 2.0))
    return let(n, lambda n: x * (n / (n + 2.0)))


def _power(x: Expr, exponent: float) -> Expr:
    if exponent == 0:
        return _like(x, 1)
    if exponent == 0.5:
        return tirx.sqrt(x)
    if exponent != int(exponent):
        # Of the negative numbers, only -inf has such a power: that of +inf.
        base = tirx.Select(x.equal(_like(x, -math.inf)), _like(x, math.inf), x)
        return tirx.exp(tirx.log(base) * exponent)
    if exponent < 0:
        return let(1.0 / x, lambda inverse: _power(inverse, -exponent))
    if exponent == 1:
        return x
    half = let(x * x, lambda square: _power(square, exponent // 2))
    return half * x if exponent % 2 else half


def _hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return _clip(_times(alpha, x) + beta, 0, 1)


def _to_bf16(x: Expr) -> Expr:
    def nearest(bits: Expr) -> Expr:
        return tirx.reinterpret("float32", (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000)

    rounded = let(tirx.reinterpret("int32", cast(x, "float32")), nearest)
    return tirx.Select(tirx.isnan(x), x, cast(rounded, type_of(x)))


def _to_f16(x: Expr) -> Expr:
    """A whole number of steps. A step is 2^-10 of x's power of two, from 2^-24 to 2^5."""
    single = cast(x, "float32")
    exponent = (tirx.reinterpret("int32", single) >> 23) & 255

    def in_steps(power: Expr) -> Expr:
        step, inverse = (tirx.reinterpret("float32", e << 23) for e in (power, 254 - power))
        return tirx.nearbyint(single * inverse) * step

    rounded = let(tirx.min(tirx.max(exponent - 10, 127 - 24), 127 + 5), in_steps)
    return tirx.Select(tirx.abs(single) < 65520, cast(rounded, type_of(x)), x * math.inf)


_GELU = 2 * math.sqrt(2 / math.pi)

_ALGORITHMS: dict[str, Callable[[Expr, float, float], Expr]] = {
    "abs": lambda x, a, b: tirx.abs(x),
    "clip": _clip,
    "clip_v2": _clip,
    "divide": lambda x, a, b: x / _like(x, a),
    "elu": lambda x, a, b: _elu(x, a),
    "exp": lambda x, a, b: tirx.exp(x),
    "gelu_erf": lambda x, a, b: let(x * 0.5, lambda h: h * tirx.erf(x * math.sqrt(0.5)) + h),
    "gelu_tanh": lambda x, a, b: _gated(x, x * (x * x * (0.044715 * _GELU) + _GELU)),
    "hardsigmoid": _hard_sigmoid,
    "hardswish": lambda x, a, b: x * _hard_sigmoid(x, a, b),
    "linear": lambda x, a, b: _times(a, x) + b,
    "log": lambda x, a, b: tirx.log(x),
    "logistic": lambda x, a, b: _gated(_like(x, 1), x),
    "mish": lambda x, a, b: _mish(x),
    "pow": lambda x, a, b: _times(a, _power(x, b)),
    "relu": lambda x, a, b: _relu(x, a),
    "round": lambda x, a, b: tirx.nearbyint(x),
    "soft_relu": lambda x, a, b: _times(1 / a if a else math.inf, _softplus(_times(a, x))),
    "sqrt": lambda x, a, b: tirx.sqrt(x),
    "square": lambda x, a, b: x * x,
    "swish": lambda x, a, b: _gated(x, _times(a, x)),
    "tanh": lambda x, a, b: tirx.tanh(x),
    "to_bf16": lambda x, a, b: _to_bf16(x),
    "to_f16": lambda x, a, b: _to_f16(x),
}


def activation(alg: str, x: Expr, alpha: float = 0.0, beta: float = 0.0) -> Expr:
    return let(x, lambda x: _ALGORITHMS[alg](x, alpha, beta))
