"""Sizes in a thread's code. The host does all arithmetic on sizes alone, and passes the results."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import tvm_ffi
from tvm import tirx

from tilewright.dsl.expr import Expr, Mutator, Stmt, Var, size_in, size_variables, type_of
from tilewright.problems.sizes import Size

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max)

Form = Literal["value", "multiplier", "shift"]


class Scalar(NamedTuple):
    """A parameter of a launch: a size's value, or what stands in for a division by it."""

    size: int
    type: str
    form: Form = "value"


def with_scalars(
    body: Stmt, quotient: Callable[[Expr, Expr, Expr], Expr]
) -> tuple[Stmt, dict[Scalar, Var]]:
    """The body with parameters in place of its sizes. It divides 32 bits by one of them with
    `quotient(x, multiplier, shift)`, since a GPU has no instruction for that."""
    scalars: dict[Scalar, Var] = {}

    def parameter(size: int, type: str, form: Form = "value") -> Var:
        return scalars.setdefault(Scalar(size, type, form), tirx.Var(f"size_{form}", type))

    def visit(node: Expr, mutator: Mutator) -> Expr:
        if isinstance(size := size_in(node), Size):
            return parameter(size, type_of(node))
        if size is not None and size_variables(node):
            return tirx.const(size, type_of(node))
        by = size_in(node.b) if isinstance(node, tirx.FloorDiv | tirx.FloorMod) else None
        if isinstance(by, Size) and (type := type_of(node)) == "int32":
            x = mutator.mutate(node.a)
            q = quotient(x, parameter(by, type, "multiplier"), parameter(by, type, "shift"))
            return q if isinstance(node, tirx.FloorDiv) else x - q * parameter(by, type)
        return node if isinstance(node, tirx.Var) else mutator.default_mutate(node)

    if size_variables(body):
        body = tvm_ffi.structural_mutate(body, ((*_ARITHMETIC, tirx.Cast, tirx.Var), visit))
    return body, scalars
