"""A weighted sum of tensors."""

import operator
from functools import reduce

from tilewright.dsl.expr import Expr, compute
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.quantization import dequantized
from tilewright.problems.drivers.sum import Sum


def declare(problem: Sum) -> Declaration:
    inputs = placeholders(problem)
    terms = [dequantized(inputs, f"src{i}") for i in range(len(problem.sources))]

    def value(*at: Expr) -> Expr:
        return reduce(operator.add, (term(*at) for term in terms))

    return Declaration(problem, {"dst": compute(problem.dst.shape, value, "result")})
