"""The parts of activations that a GPU has a shorter way to compute."""

from functools import reduce

from tvm import tirx

from tilewright.dsl.expr import Expr, called, let
from tilewright.dsl.gpu.grid import Grid

_LOG2_ERFC = (
    *(-1.62790859, -0.918416381, -0.148481622, 0.0282536838),
    *(-7.74632732e-4, -1.48943963e-3, 4.45507001e-4, -4.53585162e-5),
)
"""The terms of log2(erfc(z)) from z to z^8: a minimax fit, within 2^-24 of erfc at all z >= 0."""


def sigmoid_power(divisor: Expr) -> Expr | None:
    """The x of `1 + exp(x)`."""
    if isinstance(divisor, tirx.Add):
        for one, other in ((divisor.a, divisor.b), (divisor.b, divisor.a)):
            if isinstance(one, tirx.FloatImm) and one.value == 1 and called(other) == "exp":
                return other.args[0]
    return None


def gelu_argument(node: Expr) -> Expr | None:
    """The z of `h * erf(z) + h`."""
    if isinstance(node, tirx.Add) and isinstance(node.a, tirx.Mul) and node.a.a.same_as(node.b):
        return node.a.b.args[0] if called(node.a.b) == "erf" else None
    return None


def rough_erf(grid: Grid, z: Expr) -> Expr:
    """In half the instructions, with an error that is small beside 1 and not beside z."""

    def signed(z: Expr) -> Expr:
        size = tirx.abs(z)
        power = reduce(lambda rest, term: rest * size + term, reversed(_LOG2_ERFC)) * size
        return tirx.call_pure_extern("float32", "copysignf", 1.0 - grid.exp2(power), z)

    return let(z, signed)
