"""Pooling. The maximum of a window that holds only padding is the least value of src's type."""

from collections.abc import Callable, Mapping, Sequence
from math import prod

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from tvm import tirx

from tilewright.dsl.expr import Expr, Tensor, all_of, cast, compute, guarded, read, type_of
from tilewright.dsl.expr.declaration import Declaration, placeholders
from tilewright.dsl.expr.extremes import maximum
from tilewright.dsl.expr.post_ops import finished
from tilewright.dsl.expr.quantization import real
from tilewright.dsl.expr.reductions import identity_of, reduced
from tilewright.kernels import expected
from tilewright.kernels.bounds import Array, Bounds
from tilewright.kernels.expected_sums import in_single, sum_error
from tilewright.problems.drivers.pool import Pooling
from tilewright.problems.drivers.window import extent
from tilewright.problems.dtypes import DType


def _lowest(type: DType) -> float:
    return type.limits[0] if type.is_integer else float(ml_dtypes.finfo(type.numpy).min)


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
        a for a, pad in enumerate(problem.padding) if max(pad) > 0 and problem.alg != "avg_p"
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
    padded = [axis for axis, sides in enumerate(problem.padding) if max(sides) > 0]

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
        max(problem.padding[axis]) >= problem.kernel[axis] or problem.dilations[axis] > 1
        for axis in padded
    )

    def value(*at: Expr) -> Expr:
        y = window(*at)
        if problem.alg == "max":
            return tirx.Max(tirx.const(_lowest(problem.src.type), type_of(y)), y) if may_miss else y
        return real(y) / cast(taps(at), type_of(real(y)))

    return Declaration(problem, {"dst": finished(problem, inputs, value)})


def _windows(problem: Pooling, image: Array, fill: float) -> Array:
    """A view with the shape of dst, followed by that of the kernel."""
    margins = [(left, max(right, 0)) for left, right in problem.padding]
    padded = np.pad(image, [(0, 0), (0, 0), *margins], constant_values=fill)
    covered = list(map(extent, problem.kernel, problem.dilations))
    view = sliding_window_view(padded, covered, tuple(range(2, image.ndim)))
    outputs = (
        slice(0, n * s, s) for n, s in zip(problem.dst.shape[2:], problem.strides, strict=True)
    )
    return np.asarray(view[:, :, *outputs, *(slice(None, None, d) for d in problem.dilations)])


def reference(problem: Pooling, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    x, taps = expected.wide(inputs["src"]), tuple(range(-len(problem.kernel), 0))
    inside = _windows(problem, np.ones((1, 1, *x.shape[2:])), 0).sum(taps)
    if problem.alg == "max":
        value = _windows(problem, x, -np.inf).max(taps)
        clamped = np.maximum(value, _lowest(problem.src.type))
        value = np.where(inside == 0, clamped, value)
        y = Bounds(value, value, clamped)
    else:
        count = inside if problem.alg == "avg_np" else prod(problem.kernel)
        error = sum_error(prod(problem.kernel)) * _windows(problem, np.abs(x), 0).sum(taps)
        y = Bounds.around(_windows(problem, x, 0).sum(taps) / count, error / count)
    return {
        "dst": expected.finished(
            problem, inputs, in_single(y) if problem.attributes.post_ops else y
        )
    }
