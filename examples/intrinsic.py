"""Tutorial: add an intrinsic. docs/operators.md walks through it.

tilewright check --operators examples/intrinsic.py potential 300x1:1x500
tilewright show --operators examples/intrinsic.py --assembly potential 300x1:1x500
"""

from typing import Any

from tilewright import lang


@lang.Intrinsic
def rsqrt(x: Any) -> Any:
    """The meaning. Checks compare against it, and targets without an instruction run it."""
    return 1 / lang.sqrt(x)


def refined(x: Any, estimate: Any) -> Any:
    """One step of Newton's method doubles the bits that are right."""
    return estimate * (1.5 - 0.5 * x * estimate * estimate)


@rsqrt.instruction("avx512f", lanes=16)
def _(x: Any) -> Any:
    all_lanes = lang.constant(-1, "int16")
    return refined(x, lang.llvm("x86.avx512.rsqrt14.ps.512", x, x, all_lanes))


@rsqrt.instruction("avx2", lanes=8)
def _(x: Any) -> Any:
    return refined(x, lang.llvm("x86.avx.rsqrt.ps.256", x))


@lang.operator("elementwise")
def potential(x: Any, y: Any, *, softening: float = 0.01) -> Any:
    """1 / distance, between each of some points on a line and each of some others."""
    (m, _), (_, n) = lang.shape(x), lang.shape(y)
    gap = lang.compute((m, n), lambda i, j: x[i, 0] - y[0, j])
    return lang.compute((m, n), lambda i, j: rsqrt(gap[i, j] * gap[i, j] + softening))
