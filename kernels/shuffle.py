"""A channel shuffle."""

from tilewright.dsl.expr import Expr, compute, read
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.problems.drivers.shuffle import Shuffle
from tilewright.problems.sizes import larger


def declare(problem: Shuffle) -> Declaration:
    src, shape, axis = placeholders(problem)["src"], problem.src.shape, problem.axis
    rows = larger(1, shape[axis] // problem.group)

    def value(*at: Expr) -> Expr:
        source = at[axis] % rows * problem.group + at[axis] // rows
        return read(src, *at[:axis], source, *at[axis + 1 :])

    return Declaration(problem, {"dst": compute(shape, value, "result")})
