"""The eltwise algorithms in float64, each with the error that a float32 kernel may have."""

import math
from collections.abc import Callable

import numpy as np
from ml_dtypes import bfloat16

from tilewright.kernels.reference.bounds import EPSILON, TINY, Array, Bounds

_erfc = np.frompyfunc(math.erfc, 1, 1)


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _gelu_gate(x: Array) -> Array:
    return np.asarray(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def _line(x: Array, alpha: float, beta: float) -> Array:
    return np.asarray(alpha * x + beta)


_FUNCTIONS: dict[str, Callable[[Array, float, float], Array]] = {
    "abs": lambda x, a, b: np.abs(x),
    "clip": lambda x, a, b: np.clip(x, a, b),
    "clip_v2": lambda x, a, b: np.clip(x, a, b),
    "divide": lambda x, a, b: x / a,
    "elu": lambda x, a, b: np.where(x > 0, x, a * np.expm1(x)),
    "exp": lambda x, a, b: np.exp(x),
    "gelu_erf": lambda x, a, b: x / 2 * np.asarray(_erfc(-x / math.sqrt(2)), np.float64),
    "gelu_tanh": lambda x, a, b: x * _sigmoid(_gelu_gate(x)),
    "hardsigmoid": lambda x, a, b: np.clip(_line(x, a, b), 0, 1),
    "hardswish": lambda x, a, b: x * np.clip(_line(x, a, b), 0, 1),
    "linear": _line,
    "log": lambda x, a, b: np.log(x),
    "logistic": lambda x, a, b: _sigmoid(x),
    "mish": lambda x, a, b: x * np.tanh(np.logaddexp(0, x)),
    "pow": lambda x, a, b: a * np.power(x, b),
    "relu": lambda x, a, b: np.where(x > 0, x, a * x) if a else np.maximum(x, 0),
    "round": lambda x, a, b: np.rint(x),
    "soft_relu": lambda x, a, b: np.logaddexp(0, a * x) / np.float64(a),
    "sqrt": lambda x, a, b: np.sqrt(x),
    "square": lambda x, a, b: x * x,
    "swish": lambda x, a, b: x * _sigmoid(a * x),
    "tanh": lambda x, a, b: np.tanh(x),
    "to_bf16": lambda x, a, b: x.astype(np.float32).astype(bfloat16).astype(np.float64),
    "to_f16": lambda x, a, b: x.astype(np.float32).astype(np.float16).astype(np.float64),
}
_EXACT = ("abs", "clip", "clip_v2", "round", "to_bf16", "to_f16")


def _conditioning(alg: str, x: Array, y: Array, alpha: float, beta: float) -> Array | float:
    """What rounding inside a function adds to the error of its result `y`, in epsilons."""
    match alg:
        case "gelu_erf":  # 1 + erf(x) cancels for negative x
            return np.asarray(6 * np.minimum(np.abs(x), 6))
        case "gelu_tanh":
            return np.asarray(4 * np.abs(y * np.clip(_gelu_gate(x), -200, 0)))
        case "swish" | "soft_relu":
            return np.asarray(2 * np.abs(y * np.clip(alpha * x, -200, 0)))
        case "linear":
            return np.asarray(np.abs(alpha * x))
        case "hardsigmoid":
            return 1 + abs(beta)
        case "hardswish":
            return np.asarray((1 + abs(beta)) * np.abs(x))
        case "pow":
            return np.asarray(np.abs(y * beta) * (1 + 3 * np.abs(np.log(np.abs(x) + TINY))))
    return 0.0


def activated(x: Bounds, alg: str, alpha: float, beta: float) -> Bounds:
    alpha, beta = float(np.float32(alpha)), float(np.float32(beta))

    def function(values: Array) -> Array:
        return _FUNCTIONS[alg](values, alpha, beta)

    y = x.map(function, ulps=0)
    turns = alg in ("abs", "square", "pow") or (alg in ("relu", "elu") and alpha < 0)
    if x.low is not x.high and turns:
        # These turn at zero, so the ends of an interval across it do not bound them.
        at_zero = function(np.zeros(()))
        across = (x.low < 0) & (x.high > 0) & np.isfinite(y.low)
        pole = across & ~np.isfinite(at_zero)
        low = np.where(pole, -np.inf, np.where(across, np.minimum(y.low, at_zero), y.low))
        high = np.where(pole, np.inf, np.where(across, np.maximum(y.high, at_zero), y.high))
        y = Bounds(y.value, low, high)
    if alg in _EXACT:
        return y
    if alg == "divide":
        return y.widened(1, 2.0**-149)
    if alg == "relu":
        return y.widened(ulps=1 if alpha else 0)
    underflow = TINY * (1 + abs(alpha)) * np.clip(np.abs(x.value), 1, 200)
    return y.widened(8, EPSILON * _conditioning(alg, x.value, y.value, alpha, beta) + underflow)
