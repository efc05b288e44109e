"""Pooling. The maximum of a window that holds only padding is the least value of src's type."""

from collections.abc import Callable, Sequence
from math import prod

from tvm import tirx

from tilewright.dsl.expr import Expr, Tensor, all_of, cast, compute, guarded, read, type_of
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.extremes import maximum
from tilewright.dsl.expr.post_ops import finished
from tilewright.dsl.expr.quantization import real
from tilewright.dsl.expr.reductions import identity_of, reduced
from tilewright.problems.drivers.pool import Pooling
from tilewright.problems.drivers.window import widest


def _taps_inside(problem: Pooling, axis: int) -> Tensor:
    """For each output along a spatial axis, how many of its taps meet the image."""
    size, step = problem.src.shape[2 + axis], problem.dilations[axis]

    def count(o: Expr) -> Expr:
        start = o * problem.strides[axis] - problem.padding[axis][0]
        end = tirx.min((size - 1 - start) // step + 1, problem.kernel[axis])
        first = tirx.max((step - 1 - start) // step, 0)
        return cast(cast(tirx.max(end - first, 0), "int32"), "float32")

    return compute([problem.dst.shape[2 + axis]], count, f"taps{axis}")


def divisor(problem: Pooling) -> Callable[[Sequence[Expr]], Expr]:
    """What an average divides by, at a position of dst."""
    trimmed = [
        a for a, pad in enumerate(problem.padding) if widest(pad) > 0 and problem.alg != "avg_p"
    ]
    counts = {axis: _taps_inside(problem, axis) for axis in trimmed}

    def taps(at: Sequence[Expr]) -> Expr:
        count = tirx.const(1, "float32")
        for axis, size in enumerate(problem.kernel):
            count *= counts[axis](at[2 + axis]) if axis in counts else size
        return count

    return taps


def declare(problem: Pooling) -> Declaration:
    inputs, image = placeholders(problem), problem.src.shape[2:]
    reducer = maximum if problem.alg == "max" else tirx.Add
    padded = [axis for axis, sides in enumerate(problem.padding) if widest(sides) > 0]

    def tap(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
        place = [
            o * problem.strides[axis] + k[axis] * problem.dilations[axis] - problem.padding[axis][0]
            for axis, o in enumerate(at[2:])
        ]
        x = read(inputs["src"], *at[:2], *place)
        if reducer is tirx.Add and prod(problem.kernel) << problem.src.type.bits > 1 << 31:
            x = real(x)
        inside = all_of(tirx.And(place[axis] >= 0, place[axis] < image[axis]) for axis in padded)
        return guarded(inside, x, identity_of(reducer, type_of(x)))

    window = reduced(problem.dst.shape, problem.kernel, tap, "window", reducer)
    taps = divisor(problem)
    may_miss = any(
        widest(problem.padding[axis]) >= problem.kernel[axis] or problem.dilations[axis] > 1
        for axis in padded
    )

    def value(*at: Expr) -> Expr:
        y = window(*at)
        if problem.alg == "max":
            return tirx.Max(tirx.const(problem.lowest, type_of(y)), y) if may_miss else y
        return real(y) / cast(taps(at), type_of(real(y)))

    return Declaration(problem, {"dst": finished(problem, inputs, value)})
