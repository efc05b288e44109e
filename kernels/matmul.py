"""Matrix multiplication, with batch dimensions that broadcast."""

from collections.abc import Sequence

from tilewright.dsl.expr import Expr, Tensor, broadcast, read, shape_of
from tilewright.dsl.expr.declaration import Declaration, placeholders, summed
from tilewright.dsl.expr.post_ops import biased, finished, with_gate
from tilewright.dsl.expr.quantization import dequantized
from tilewright.problems.problem import Problem


def declare(problem: Problem) -> Declaration:
    inputs = placeholders(problem)
    src, wei = dequantized(inputs, "src"), dequantized(inputs, "wei")
    shape, terms = problem.outputs["dst"].shape, problem.inputs["src"].shape[-1]

    def element(matrices: Tensor, batch: Sequence[Expr], i: Expr, j: Expr) -> Expr:
        own = (b if size != 1 else 0 for b, size in zip(batch, shape_of(matrices), strict=False))
        return read(matrices, *own, i, j)

    def product(weights: Tensor) -> Tensor:
        def term(at: Sequence[Expr], over: Sequence[Expr]) -> Expr:
            (*batch, m, n), (k,) = at, over
            return element(src, batch, m, k) * element(weights, batch, k, n)

        return summed(shape, [terms], term, "sum" if weights is wei else "gate_sum")

    total = product(wei)

    def value(*at: Expr) -> Expr:
        return biased(inputs, read(total, *at), lambda bias: broadcast(bias, shape, at))

    return Declaration(
        problem, {"dst": finished(problem, with_gate(problem, inputs, product), value)}
    )
