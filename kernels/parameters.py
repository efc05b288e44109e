"""Numbers such as eps, which a problem either fixes or takes as an input."""

from collections.abc import Mapping

from tilewright.dsl.expr import Expr, Tensor, read
from tilewright.problems.primitive import Primitive


def number(problem: Primitive, inputs: Mapping[str, Tensor], name: str) -> Expr | float:
    return read(inputs[name], 0) if name in inputs else getattr(problem, name)
