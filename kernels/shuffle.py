"""A channel shuffle."""

from collections.abc import Mapping

from tilewright.dsl.expr import Expr, compute, read
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.kernels import expected
from tilewright.kernels.bounds import Array, Bounds
from tilewright.problems.drivers.shuffle import Shuffle


def declare(problem: Shuffle) -> Declaration:
    src, shape, axis = placeholders(problem)["src"], problem.src.shape, problem.axis
    rows = max(1, shape[axis] // problem.group)

    def value(*at: Expr) -> Expr:
        source = at[axis] % rows * problem.group + at[axis] // rows
        return read(src, *at[:axis], source, *at[axis + 1 :])

    return Declaration(problem, {"dst": compute(shape, value, "result")})


def reference(problem: Shuffle, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    shape, axis = problem.src.shape, problem.axis
    matrix = (*shape[:axis], shape[axis] // problem.group, problem.group, *shape[axis + 1 :])
    turned = expected.wide(inputs["src"]).reshape(matrix).swapaxes(axis, axis + 1)
    return {"dst": Bounds.around(turned.reshape(shape))}
