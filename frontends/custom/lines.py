"""Which operators take the stock schedule for lines."""

from math import prod

from tilewright.dsl.expr import Tensor, inline, is_reduction, reads_in, variables
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.expr.recurrences import is_scan
from tilewright.dsl.expr.reductions import is_carried
from tilewright.dsl.patterns.scatter_sum import ScatterSum
from tilewright.problems.drivers.matmul import Matmul
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import typical


def suits_lines(declaration: Declaration, like: Problem | None) -> bool:
    """Whether it has a scan, a fold, rows that are gathered, or reductions for several outputs.

    One that is `like` a built-in problem keeps that, unless it is a product that reuses nothing.
    """
    tensors = declaration.tensors()
    if any(map(ScatterSum.of, tensors)) and not any(map(is_carried, tensors)):
        return False
    if like is None:
        shares = len(declaration.outputs) > 1 and any(map(is_reduction, tensors))
        return shares or any(is_carried(t) or _gathers_rows(t, declaration) for t in tensors)
    if not isinstance(like, Matmul) or 1 not in like.dst.shape[-2:]:
        return False
    return any(is_scan(t) or _gathers_rows(t, declaration) for t in tensors)


def _gathers_rows(tensor: Tensor, declaration: Declaration) -> bool:
    """Whether it reads whole rows of the largest input, at indices that are data."""
    inputs = declaration.problem.inputs
    largest = max(inputs, key=lambda name: typical(prod(inputs[name].shape)))
    reads = (at for source, at in reads_in(inline(tensor.op.body[0])) if source.name == largest)
    return any(
        variables(at[-1]) and not reads_in(at[-1]) and any(map(reads_in, at)) for at in reads
    )
