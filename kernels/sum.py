"""A weighted sum of tensors."""

import operator
from collections.abc import Mapping
from functools import reduce

import numpy as np

from tilewright.dsl.expr import Expr, compute
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.quantization import dequantized
from tilewright.kernels import expected
from tilewright.kernels.bounds import EPSILON, Array, Bounds
from tilewright.problems.drivers.sum import Sum


def declare(problem: Sum) -> Declaration:
    inputs = placeholders(problem)
    terms = [dequantized(inputs, f"src{i}") for i in range(len(problem.sources))]

    def value(*at: Expr) -> Expr:
        return reduce(operator.add, (term(*at) for term in terms))

    return Declaration(problem, {"dst": compute(problem.dst.shape, value, "result")})


def reference(problem: Sum, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    terms = np.stack([expected.dequantized(inputs, f"src{i}") for i in range(len(problem.sources))])
    return {"dst": Bounds.around(terms.sum(0), (len(terms) + 1) * EPSILON * np.abs(terms).sum(0))}
