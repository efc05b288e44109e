"""The derivatives of the eltwise algorithms. At a corner each takes the side that oneDNN does."""

import math
from collections.abc import Callable

from tvm import tirx

from tilewright.dsl.expr import Expr, let, type_of
from tilewright.dsl.expr.activations import activation

_GELU = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _GELU


def _like(x: Expr, value: Expr | float) -> Expr:
    return tirx.const(value, type_of(x)) if isinstance(value, int | float) else value


def _either(x: Expr, condition: Expr, then: Expr | float, otherwise: Expr | float) -> Expr:
    return tirx.Select(condition, _like(x, then), _like(x, otherwise))


def _between(x: Expr, low: float, high: float, slope: Expr | float = 1) -> Expr:
    return _either(x, tirx.And(x > _like(x, low), x < _like(x, high)), slope, 0)


def _sigmoid(z: Expr, use: Callable[[Expr, Expr], Expr]) -> Expr:
    """`use(sigmoid(z), its derivative)`. Both come from e^-|z|, so that neither cancels."""

    def from_power(z: Expr, e: Expr) -> Expr:
        return let(1.0 / (1.0 + e), lambda r: use(tirx.Select(z > 0, r, e * r), e * r * r))

    return let(z, lambda z: let(tirx.exp(-tirx.abs(z)), lambda e: from_power(z, e)))


def _gated(x: Expr, gate: Expr, gate_slope: Expr | float) -> Expr:
    """Of x * sigmoid(gate)."""
    return _sigmoid(gate, lambda value, slope: value + x * gate_slope * slope)


def _gelu_erf(x: Expr) -> Expr:
    density = tirx.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return tirx.erf(x * math.sqrt(0.5)) * 0.5 + 0.5 + x * density


def _mish(x: Expr) -> Expr:
    # With e = e^x and n = e (e + 2), tanh(softplus(x)) is n / (n + 2); past 20 the slope is 1.
    def from_power(x: Expr, e: Expr) -> Expr:
        r = 1.0 / (e * (e + 2.0) + 2.0)
        return let(r, lambda r: e * r * (e + 2.0 + 4.0 * x * (e + 1.0) * r))

    return let(tirx.Min(_like(x, 20), x), lambda x: let(tirx.exp(x), lambda e: from_power(x, e)))


def _hard_swish(x: Expr, alpha: float, beta: float) -> Expr:
    def from_line(line: Expr) -> Expr:
        return _either(x, line >= 1, 1, _either(x, line > 0, line + x * alpha, 0))

    return let(activation("linear", x, alpha, beta), from_line)


_Derivative = Callable[[Expr, float, float], Expr]

_FROM_SOURCE: dict[str, _Derivative] = {
    "abs": lambda x, a, b: _either(x, x > 0, 1, _either(x, x < 0, -1, 0)),
    "clip": lambda x, a, b: _either(x, tirx.And(x > _like(x, a), x <= _like(x, b)), 1, 0),
    "clip_v2": _between,
    "elu": lambda x, a, b: _either(x, x > 0, 1, tirx.exp(x) * a),
    "exp": lambda x, a, b: tirx.exp(x),
    "gelu_erf": lambda x, a, b: _gelu_erf(x),
    "gelu_tanh": lambda x, a, b: _gated(
        x, x * (x * x * _CUBIC + _GELU), x * x * (3 * _CUBIC) + _GELU
    ),
    "hardsigmoid": lambda x, a, b: let(
        activation("linear", x, a, b), lambda line: _between(line, 0, 1, a)
    ),
    "hardswish": _hard_swish,
    "linear": lambda x, a, b: _like(x, a),
    "log": lambda x, a, b: 1.0 / x,
    "logistic": lambda x, a, b: _sigmoid(x, lambda _, slope: slope),
    "mish": lambda x, a, b: _mish(x),
    "pow": lambda x, a, b: activation("pow", x, a * b, b - 1) if b else _like(x, 0),
    "relu": lambda x, a, b: _either(x, x > 0, 1, a),
    "round": lambda x, a, b: _like(x, 0),
    "soft_relu": lambda x, a, b: activation("logistic", x * a),
    "sqrt": lambda x, a, b: 0.5 / tirx.sqrt(x),
    "square": lambda x, a, b: x + x,
    "swish": lambda x, a, b: _gated(x, x * a, a),
    "tanh": lambda x, a, b: _sigmoid(x + x, lambda _, slope: slope * 4.0),
}

_FROM_RESULT: dict[str, _Derivative] = {
    "clip_v2": _between,
    "elu": lambda y, a, b: _either(y, y > 0, 1, y + a),
    "exp": lambda y, a, b: y,
    "logistic": lambda y, a, b: y * (1.0 - y),
    "relu": _FROM_SOURCE["relu"],
    "sqrt": lambda y, a, b: 0.5 / y,
    "tanh": lambda y, a, b: (1.0 - y) * (1.0 + y),
}


def derivative(alg: str, x: Expr, alpha: float = 0.0, beta: float = 0.0) -> Expr:
    return let(x, lambda x: _FROM_SOURCE[alg](x, alpha, beta))


def derivative_from_result(alg: str, y: Expr, alpha: float = 0.0, beta: float = 0.0) -> Expr:
    """The derivative where the function's value is `y`."""
    return let(y, lambda y: _FROM_RESULT[alg](y, alpha, beta))
