"""float32 transcendentals as polynomials, which vectorize where calls of libm would not.

The coefficients are minimax fits of the relative error. Infinities, NaN and signed zeros come
out as libm gives them. docs/accuracy.md states the error bounds, and tests hold them.
"""

from collections.abc import Sequence
from math import inf, nan

from tvm import ir, tirx

from tilewright.dsl.cpu.codecs import bits_as
from tilewright.dsl.cpu.intrinsics.operation import operation
from tilewright.dsl.expr import Expr, cast, lanes_of, let, type_of

LOG2_E = 1.44269504
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4  # a multiple of the first is exact
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
EXP_RANGE = -104.0, 89.0  # beyond it, e^x is zero or infinite

_EXP = (1.0, 1.0, 0.499999934, 0.166665203, 0.0416683919, 0.00836875629, 0.0013814518)
_LOG = (
    *(-0.499999916, 0.333339502, -0.250017553, 0.199620715),
    *(-0.165705059, 0.149179786, -0.14307542, 0.0873485437),
)
_ERF = (
    (1.12837914, 0.193545693, 0.0531018328, 0.00388337264, 0.000284566821, 1.9867808e-06),
    (1.0, 0.50485796, 0.115350264, 0.0152073074, 0.00118557865, 3.74202077e-05),
)
_TANH = (
    (1.0, 0.133744755, 0.00348781137, 2.04811919e-05, 1.3177529e-08),
    (1.0, 0.467077892, 0.0258473898, 0.000327292071, 7.70404897e-07),
)


def like(x: Expr, value: float) -> Expr:
    """A constant with the type and lanes of `x`."""
    constant = tirx.const(value, type_of(x).partition("x")[0])
    return constant if lanes_of(x) == 1 else tirx.Broadcast(constant, lanes_of(x))


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    return ir.Call("tirx.fma", [a, b, c], ret_ty=a.ty)


def clamp(x: Expr, low: float, high: float) -> Expr:
    return tirx.Min(like(x, high), tirx.Max(like(x, low), x))


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    total = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, like(x, coefficient))
    return total


def _odd_rational(fit: Sequence[Sequence[float]], x: Expr, limit: float) -> Expr:
    """x P(x^2) / Q(x^2), held at its value at `limit` beyond it."""

    def ratio(x: Expr) -> Expr:
        return let(x * x, lambda t: x * _polynomial(fit[0], t) / _polynomial(fit[1], t))

    return let(clamp(x, -limit, limit), ratio)


@operation("float32")
def times_power_of_two(x: Expr, n: Expr) -> Expr:
    """x * 2^n for a whole n within 254 of zero: in two halves, so that it may overflow."""

    def scaled(n: Expr) -> Expr:
        halves = (n >> 1, n - (n >> 1))
        first, second = (bits_as("float32", (half + 127) << 23) for half in halves)
        return x * first * second

    return let(bits_as("int32", n + ROUNDER) - 0x4B400000, scaled)


def less_logs_of_two(x: Expr, n: Expr) -> Expr:
    """x - n ln(2), without the error of a rounded ln(2)."""
    return fma(n, like(x, -_LN2_LOW), fma(n, like(x, -_LN2_HIGH), x))


@operation("float32")
def exp(x: Expr) -> Expr:
    """e^x = 2^n e^r, with r within ln(2) / 2 of zero."""

    def reduced(x: Expr, n: Expr) -> Expr:
        return times_power_of_two(let(less_logs_of_two(x, n), lambda r: _polynomial(_EXP, r)), n)

    def clamped(x: Expr) -> Expr:
        n = fma(x, like(x, LOG2_E), like(x, ROUNDER)) - ROUNDER
        return let(n, lambda n: reduced(x, n))

    return let(clamp(x, *EXP_RANGE), clamped)


def log(x: Expr) -> Expr:
    """log(x) = n ln(2) + log(1 + f), with 1 + f between sqrt(1/2) and sqrt(2)."""
    root_half = 0x3F3504F3
    denormal = x < like(x, 2.0**-126)

    def reduced(n: Expr, f: Expr) -> Expr:
        small = fma(f * f, _polynomial(_LOG, f), n * _LN2_LOW) + f
        return fma(n, like(x, _LN2_HIGH), small)

    def split(bits: Expr) -> Expr:
        n = cast(bits >> 23, "float32") - tirx.Select(denormal, like(x, 23), like(x, 0))
        f = bits_as("float32", (bits & 0x7FFFFF) + root_half) - 1.0
        return let(n, lambda n: let(f, lambda f: reduced(n, f)))

    finite = let(bits_as("int32", tirx.Select(denormal, x * 2.0**23, x)) - root_half, split)
    positive = tirx.Select(x < like(x, inf), finite, x)
    otherwise = tirx.Select(tirx.EQ(x, like(x, 0)), like(x, -inf), like(x, nan))
    return tirx.Select(x > like(x, 0), positive, otherwise)


def log1p(x: Expr) -> Expr:
    """log(1 + x), corrected for what rounding 1 + x loses."""

    def corrected(u: Expr) -> Expr:
        plain = tirx.Or(tirx.EQ(u, like(x, 1)), tirx.EQ(u, like(x, inf)))
        return tirx.Select(plain, x, tirx.log(u) * (x / (u - 1.0)))

    return let(x + 1.0, corrected)


@operation("float32")
def erf(x: Expr) -> Expr:
    return _odd_rational(_ERF, x, 3.953125)  # where the fit gives exactly 1


def tanh(x: Expr) -> Expr:
    return clamp(_odd_rational(_TANH, x, 9.125), -1.0, 1.0)
