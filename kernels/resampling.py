"""Resizing an image. Positions are worked out in integers, so no size is too large for them."""

import operator
from functools import reduce
from itertools import product

from tvm import tirx

from tilewright.dsl.expr import Expr, Tensor, cast, compute, index, read
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.post_ops import finished
from tilewright.problems.drivers.resampling import Resampling


def _nearest(dim: int, before: int, after: int) -> Tensor:
    return compute(
        [after], lambda o: cast((2 * o + 1) * before // (2 * after), "int32"), f"at{dim}"
    )


def _neighbour(dim: int, before: int, after: int, side: int) -> tuple[Tensor, Tensor]:
    """For each output, the input to its left (side 0) or right (1), and that input's weight."""

    def position(o: Expr) -> Expr:  # in steps of 1 / (2 * after)
        return (2 * o + 1) * before - after

    def place(o: Expr) -> Expr:
        inside = tirx.min(tirx.max(position(o) // (2 * after) + side, 0), before - 1)
        return cast(inside, "int32")

    def weight(o: Expr) -> Expr:
        past = position(o) % (2 * after)
        return cast(cast(past if side else 2 * after - past, "int32"), "float32") / (2 * after)

    name = f"{('left', 'right')[side]}{dim}"
    return compute([after], place, name), compute([after], weight, f"{name}_weight")


def declare(problem: Resampling) -> Declaration:
    inputs = placeholders(problem)
    axes = [(d, problem.src.shape[d], size) for d, size in enumerate(problem.dst.shape)]
    resized = [axis for axis in axes if axis[1] != axis[2]]

    def src(at: tuple[Expr, ...], places: list[Tensor]) -> Expr:
        moved = {d: index(place(at[d])) for (d, _, _), place in zip(resized, places, strict=True)}
        return read(inputs["src"], *(moved.get(d, i) for d, i in enumerate(at)))

    if problem.alg == "nearest" or not resized:
        places = [_nearest(*axis) for axis in resized]
        return Declaration(problem, {"dst": finished(problem, inputs, lambda *at: src(at, places))})
    sides = [[_neighbour(*axis, side) for side in (0, 1)] for axis in resized]

    def value(*at: Expr) -> Expr:
        def term(corner: tuple[tuple[Tensor, Tensor], ...]) -> Expr:
            weights = (w(at[d]) for (d, _, _), (_, w) in zip(resized, corner, strict=True))
            x = cast(src(at, [place for place, _ in corner]), "float32")
            return x * reduce(operator.mul, weights)

        return reduce(operator.add, map(term, product(*sides)))

    return Declaration(problem, {"dst": finished(problem, inputs, value)})
