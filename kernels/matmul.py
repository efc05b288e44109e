"""Matrix multiplication, with batch dimensions that broadcast."""

from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.dsl.declaration import Declaration, placeholders, summed
from tilewright.dsl.expr import Expr, broadcast, read
from tilewright.dsl.post_ops import biased, finished
from tilewright.dsl.quantization import dequantized
from tilewright.kernels import expected
from tilewright.kernels.bounds import Array, Bounds
from tilewright.problems.problem import Problem


def declare(problem: Problem) -> Declaration:
    inputs = placeholders(problem)
    src, wei = dequantized(inputs, "src"), dequantized(inputs, "wei")
    *batch, rows, columns = shape = problem.outputs["dst"].shape
    depth = problem.inputs["src"].shape[-1]

    def product(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
        *b, m, n = at
        left = broadcast(src, (*batch, rows, depth), (*b, m, *k))
        return left * broadcast(wei, (*batch, depth, columns), (*b, *k, n))

    total = summed(shape, [depth], product)

    def value(*at: Expr) -> Expr:
        return biased(inputs, read(total, *at), lambda bias: broadcast(bias, shape, at))

    return Declaration(problem, {"dst": finished(problem, inputs, value)})


def reference(problem: Problem, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    depth = problem.inputs["src"].shape[-1]
    total = expected.contracted(problem, inputs, np.matmul, depth, summed_axes=([-1], [-2]))
    return {"dst": expected.finished(problem, inputs, expected.plus(total, inputs.get("bia")))}
