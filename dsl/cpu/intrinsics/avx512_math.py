"""Transcendentals from tables of 32 entries, which AVX-512 looks up in two registers.

A look-up leaves the multipliers free, and shortens the polynomial that follows it.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from tvm import tirx

from tilewright.dsl.cpu.codecs import bits_as
from tilewright.dsl.cpu.intrinsics.operation import llvm
from tilewright.dsl.cpu.math import (
    EXP_RANGE,
    LOG2_E,
    ROUNDER,
    erf,
    exp,
    fma,
    less_logs_of_two,
    like,
    times_power_of_two,
)
from tilewright.dsl.expr import Expr, let

ENTRIES = 32
_ERF_STEP, _ERF_DEGREE = 1 / 8, 4


def _look_up(table: Iterable[float], rounded: Expr) -> Expr:
    """The entry that the last five bits of a float name."""
    entries = [tirx.const(float(entry), "float32") for entry in table]
    low, high = (tirx.Shuffle(entries[at : at + 16], list(range(16))) for at in (0, 16))
    return llvm("x86.avx512.vpermi2var.ps.512", "float32x16", low, bits_as("int32", rounded), high)


def _fit(f: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """Nearly the best polynomial over an interval: the one that is exact at Chebyshev's points."""
    series = Chebyshev.interpolate(np.vectorize(f), degree, [low, high])
    return list(series.convert(kind=Polynomial).coef)


def _erf_pieces() -> list[list[float]]:
    """Polynomials in the distance from each multiple of the step. The ends are exactly 0 and 1."""
    half = _ERF_STEP / 2

    def around(centre: float) -> list[float]:
        return _fit(lambda t: math.erf(centre + t), -half, half, _ERF_DEGREE)

    first = [0.0, *_fit(lambda t: math.erf(t) / t, 0, half, _ERF_DEGREE - 1)]
    last = [1.0, *[0.0] * _ERF_DEGREE]
    return [first, *(around(i * _ERF_STEP) for i in range(1, ENTRIES - 1)), last]


_ERF = list(zip(*_erf_pieces(), strict=True))
_POWERS_OF_TWO = [2 ** (i / ENTRIES) for i in range(ENTRIES)]
# e^r - 1 = r (a + r / 2) for |r| < ln(2) / 64, where `a` stands in for the cubic term too.
_EXP_SLOPE = 1 + (math.log(2) / ENTRIES / 2) ** 2 / 8


@exp.instruction("avx512f", lanes=16)
def _exp(x: Expr) -> Expr:
    """e^x = 2^n e^r, with n a multiple of 1/32. Scaling ignores n's fraction: it is looked up."""
    rounder = ROUNDER / ENTRIES

    def near(power: Expr, r: Expr) -> Expr:
        return fma(power * r, fma(r, like(r, 0.5), like(r, _EXP_SLOPE)), power)

    def scaled(x: Expr, rounded: Expr, n: Expr) -> Expr:
        power, rest = _look_up(_POWERS_OF_TWO, rounded), less_logs_of_two(x, n)
        return times_power_of_two(let(power, lambda p: let(rest, lambda r: near(p, r))), n)

    def clamped(x: Expr) -> Expr:
        rounded = fma(x, like(x, LOG2_E), like(x, rounder))
        return let(rounded, lambda z: let(z - rounder, lambda n: scaled(x, z, n)))

    # No upper limit is needed: whatever a huge x leaves of r, the polynomial is positive, and
    # vscalefps gives infinity for an infinite n even when its other operand is NaN.
    return let(tirx.Max(like(x, EXP_RANGE[0]), x), clamped)


@erf.instruction("avx512f", lanes=16)
def _erf(x: Expr) -> Expr:
    rounder = ROUNDER * _ERF_STEP

    def piece(rounded: Expr, t: Expr) -> Expr:
        total = _look_up(_ERF[-1], rounded)
        for coefficients in reversed(_ERF[:-1]):
            total = fma(total, t, _look_up(coefficients, rounded))
        return total

    def positive(x: Expr) -> Expr:
        return let(x + rounder, lambda z: let(x - (z - rounder), lambda t: piece(z, t)))

    size = let(tirx.Min(like(x, (ENTRIES - 1) * _ERF_STEP), tirx.abs(x)), positive)
    return bits_as("float32", bits_as("int32", size) | (bits_as("int32", x) >> 31 << 31))
