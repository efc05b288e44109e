"""The gradient of resizing, an axis at a time: each input gathers from the outputs that read it."""

from collections.abc import Sequence

from tvm import tirx

from tilewright.dsl.expr import Expr, Tensor, cast, compute, index, read, shape_of
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.reductions import reduced
from tilewright.problems.drivers.resampling import Resampling
from tilewright.problems.gradient import Gradient


def _gathered(gradient: Tensor, dim: int, before: int, is_linear: bool) -> Tensor:
    """Lengths count in units of 1 / (2 * after) inputs: output o lies at (2 o + 1) * before."""
    shape = shape_of(gradient)
    after = shape[dim]
    reach = 2 * after if is_linear else after
    readers = min(after, -(-reach // before))

    def first(i: Expr) -> Expr:
        start = -((before + reach - (2 * i + 1) * after) // (2 * before))
        return cast(tirx.min(tirx.max(start, 0), after - readers), "int32")

    firsts = compute([before], first, f"first{dim}")

    def weight(i: Expr, j: Expr) -> Expr:
        place = (2 * (index(firsts(i)) + j) + 1) * before
        if not is_linear:
            return cast(tirx.EQ(place // (2 * after), i), "float32")
        inside = tirx.min(tirx.max(place, after), (2 * before - 1) * after)
        away = inside - (2 * i + 1) * after
        share = tirx.max(reach - tirx.max(away, -away), 0)
        return cast(cast(share, "int32"), "float32") / reach

    weights = compute([before, readers], weight, f"weights{dim}")

    def term(at: Sequence[Expr], j: Sequence[Expr]) -> Expr:
        share, place = read(weights, at[dim], *j), index(read(firsts, at[dim])) + j[0]
        value = cast(read(gradient, *at[:dim], place, *at[dim + 1 :]), "float32")
        return tirx.Select(share > 0, value * share, tirx.const(0, "float32"))

    return reduced([*shape[:dim], before, *shape[dim + 1 :]], [readers], term, f"gathered{dim}")


def declare(problem: Gradient[Resampling]) -> Declaration:
    gradient, shape = placeholders(problem)["diff_dst"], problem.forward.src.shape
    for dim, size in enumerate(shape):
        if size != problem.forward.dst.shape[dim]:
            gradient = _gathered(gradient, dim, size, problem.forward.alg == "linear")
    return Declaration(problem, {"diff_src": compute(shape, gradient, "result")})
