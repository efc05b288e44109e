"""The gradients of activation functions, PReLU and shuffle."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from tilewright.kernels.reference.bounds import EPSILON, TINY, Array, Bounds, anything_where, wide
from tilewright.kernels.reference.sums import bounded_sum
from tilewright.problems.drivers.eltwise import Eltwise
from tilewright.problems.drivers.prelu import PRelu
from tilewright.problems.drivers.shuffle import Shuffle
from tilewright.problems.gradient import Gradient


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _sech2(x: Array) -> Array:
    return np.asarray(np.cosh(x) ** -2.0)


def _gelu_tanh(x: Array) -> list[Array]:
    scale = math.sqrt(2 / math.pi)
    u, du = scale * (x + 0.044715 * x**3), scale * (1 + 0.134145 * x**2)
    return [_sigmoid(2 * u), x * du * _sech2(u) / 2]


def _gelu_erf(x: Array) -> list[Array | float]:
    erf = np.asarray(np.frompyfunc(math.erf, 1, 1)(x / math.sqrt(2)), np.float64)
    return [0.5, erf / 2, x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)]


def _mish(x: Array) -> list[Array]:
    softplus = np.logaddexp(0, x)
    return [np.tanh(softplus), x * _sigmoid(x) * _sech2(softplus)]


def _ramp(x: Array, a: float, b: float) -> Array:
    return np.asarray((a * x + b > 0) & (a * x + b < 1))


# Each derivative as terms to add, which may cancel. A `_dst` form is in terms of the result.
_TERMS: dict[str, Callable[..., list[Array] | list[Array | float]]] = {
    "abs": lambda x, a, b: [np.sign(x)],
    "clip": lambda x, a, b: [(x > a) & (x <= b)],
    "clip_v2": lambda x, a, b: [(x > a) & (x < b)],
    "elu": lambda x, a, b: [np.where(x > 0, 1, a * np.exp(x))],
    "exp": lambda x, a, b: [np.exp(x)],
    "gelu_erf": lambda x, a, b: _gelu_erf(x),
    "gelu_tanh": lambda x, a, b: _gelu_tanh(x),
    "hardsigmoid": lambda x, a, b: [a * _ramp(x, a, b)],
    "hardswish": lambda x, a, b: [a * x + b >= 1, *(_ramp(x, a, b) * t for t in (2 * a * x, b))],
    "linear": lambda x, a, b: [a],
    "log": lambda x, a, b: [1 / x],
    "logistic": lambda x, a, b: [_sech2(x / 2) / 4],
    "mish": lambda x, a, b: _mish(x),
    "pow": lambda x, a, b: [a * b * np.power(x, b - 1) if b else 0.0],
    "relu": lambda x, a, b: [np.where(x > 0, 1, a)],
    "round": lambda x, a, b: [0.0],
    "soft_relu": lambda x, a, b: [_sigmoid(a * x)],
    "sqrt": lambda x, a, b: [0.5 / np.sqrt(x)],
    "square": lambda x, a, b: [2 * x],
    "swish": lambda x, a, b: [_sigmoid(a * x), a * x * _sech2(a * x / 2) / 4],
    "tanh": lambda x, a, b: [_sech2(x)],
    "clip_v2_dst": lambda y, a, b: [(y > a) & (y < b)],
    "elu_dst": lambda y, a, b: [np.where(y > 0, 1, y), np.where(y > 0, 0, a)],
    "exp_dst": lambda y, a, b: [y],
    "logistic_dst": lambda y, a, b: [y, -y * y],
    "relu_dst": lambda y, a, b: [np.where(y > 0, 1, a)],
    "sqrt_dst": lambda y, a, b: [0.5 / y],
    "tanh_dst": lambda y, a, b: [1.0, -y * y],
}


def _exponent(alg: str, x: Array, alpha: float, beta: float) -> Array | float:
    """The size of a rounded value that goes through e^x, which makes its error a relative one."""
    match alg:
        case "gelu_tanh":
            return np.asarray(np.clip(-1.6 * x - 0.072 * x**3, 0, 200))
        case "swish" | "soft_relu":
            return np.asarray(np.clip(-alpha * x, 0, 200))
        case "pow":
            return np.asarray(np.abs(np.log(np.abs(x) + TINY)) * (1 + abs(beta)))
    return 0.0


def eltwise(problem: Gradient[Eltwise], inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    op = problem.forward
    dy, x = (wide(inputs[name]) for name in problem.inputs)
    alpha, beta = (float(np.float32(value)) for value in (op.alpha, op.beta))
    terms = [np.float64(1) * t for t in _TERMS[op.alg + "_dst" * op.from_dst](x, alpha, beta)]
    roundings = 16 + 4 * _exponent(op.alg, x, alpha, beta)
    error = roundings * EPSILON * sum(map(np.abs, terms)) + TINY * np.clip(np.abs(x), 1, 200) ** 3
    result = Bounds.around(dy * sum(terms), np.abs(dy) * error + TINY)
    if op.alg not in ("hardsigmoid", "hardswish"):
        return {"diff_src": result}
    line = alpha * x + beta  # Rounding may put it on either side of a corner.
    gap = np.minimum(np.abs(line), np.abs(line - 1))
    exact = (alpha * x).astype(np.float32) == alpha * x
    near = (gap <= 4 * EPSILON * (1 + abs(beta))) & ~(exact & (gap == 0))
    return {"diff_src": anything_where(near, result)}


def prelu(problem: Gradient[PRelu], inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    dy, x, slope = (wide(inputs[name]) for name in ("diff_dst", "src", "wei"))
    shared = [d for d, size in enumerate(slope.shape) if size == 1]
    return {
        "diff_src": Bounds.around(np.where(x > 0, dy, dy * slope)).widened(2, TINY),
        "diff_wei": bounded_sum(np.where(x > 0, 0, dy * x), shared, roundings=1),
    }


def shuffle(problem: Gradient[Shuffle], inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    axis, group = problem.forward.axis, problem.forward.group
    size = problem.forward.src.shape[axis]
    sources = np.arange(size).reshape(size // group, group).T.ravel()
    return {"diff_src": Bounds.around(wide(inputs["diff_dst"]).take(sources.argsort(), axis))}
