"""A maximum and a minimum that keep NaN, as PyTorch's do.

TVM's `Max` and `Min` return their second operand where either is NaN. That is one instruction on
x86, and serves where the first is a constant, or where NaN reaches the result in another way.
"""

from collections.abc import Callable
from math import isnan

from tvm import ir, tirx

from tilewright.dsl.cpu.intrinsics.operation import operation
from tilewright.dsl.expr import Expr, Tensor, expect, find, is_call, retyped, type_of


class Extreme:
    """A function of two values, and a reducer. `plain` is TVM's."""

    def __init__(self, name: str, plain: Callable[[Expr, Expr], Expr]) -> None:
        def meaning(total: Expr, term: Expr) -> Expr:
            # Only the term is tested, so a reduction does not wait for the test. A NaN of all ones
            # is the test's own mask; given the term itself, LLVM would not use its max instruction.
            ones = tirx.const(-1, "int32").astype(retyped(term, f"int{term.ty.dtype.bits}"))
            nan = tirx.reinterpret(type_of(term), ones)
            return tirx.Select(tirx.isnan(term), nan, plain(term, total))

        self.plain, self.name = plain, operation("float32", name)(meaning).name
        self.__name__ = name

    def __call__(self, a: Expr, b: Expr) -> Expr:
        if not type_of(a).startswith("float"):
            return self.plain(a, b)
        for constant, other in ((a, b), (b, a)):
            if isinstance(constant, tirx.FloatImm) and not isnan(constant.value):
                return self.plain(constant, other)
        return tirx.call_pure_extern(type_of(a), self.name, a, b)


maximum, minimum = Extreme("maximum", tirx.Max), Extreme("minimum", tirx.Min)


def extern_name(call: ir.Call) -> str:
    return expect(call.args[0], ir.StringImm).value


def extreme_of(value: Expr) -> Extreme | None:
    """Which of the two the expression calls, if either. Its operands are `args[1:]`."""
    name = extern_name(value) if is_call(value, "call_pure_extern") else ""
    return {maximum.name: maximum, minimum.name: minimum}.get(name)


def takes_extremes(tensor: Tensor) -> bool:
    """Whether its definition calls either."""
    return any(map(extreme_of, find(tensor.op.body, ir.Call)))
