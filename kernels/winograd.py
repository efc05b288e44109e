"""Winograd's convolution: another declaration of a dense 2-D one, with fewer products.

A square tile of outputs is `A' [(G g G') * (B' d B)] A`, for the filter g and the pixels d under
the tile. The sum over input channels goes inside the brackets, as a matmul for each point.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from tilewright.dsl.expr import Expr, Tensor, compute, read, shape_of
from tilewright.dsl.expr.declaration import Declaration, placeholders, summed
from tilewright.dsl.expr.quantization import dequantized
from tilewright.dsl.patterns.matching import around_sum
from tilewright.kernels.conv import filters, padded
from tilewright.problems.drivers.conv import Convolution

# Where the polynomials are evaluated, besides infinity. Pairs either side of 1 in size keep the
# powers near 1, and so the error several times below that of the usual 0, 1, -1, 2, -2.
_POINTS = {
    2: (0, 1),
    3: (0, 1, -1),
    4: (0.5, -0.5, 1.5, -1.5),
    5: (0, 0.625, -0.625, 1.5, -1.5),
}


class Transforms(NamedTuple):
    """B', G and A' along one axis."""

    pixels: NDArray[np.float64]
    taps: NDArray[np.float64]
    outputs: NDArray[np.float64]

    @classmethod
    def of(cls, outputs: int, taps: int, stride: int = 1) -> "Transforms":
        """With a stride, each phase is a convolution of its own, and their points add up."""
        pixels = np.eye((outputs - 1) * stride + taps)
        picks = [(pixels[phase::stride], np.eye(taps)[phase::stride]) for phase in range(stride)]
        phases = [(_toom_cook(outputs, len(own)), under, own) for under, own in picks]
        return cls(
            np.vstack([t.pixels @ under for t, under, _ in phases]),
            np.vstack([t.taps @ own for t, _, own in phases]),
            np.hstack([t.outputs for t, _, _ in phases]),
        )


def _toom_cook(outputs: int, taps: int) -> Transforms:
    if taps == 1:
        return Transforms(np.eye(outputs), np.ones((outputs, 1)), np.eye(outputs))
    points = np.array(_POINTS[outputs + taps - 2], float)
    others = [np.delete(points, k) for k in range(len(points))]

    def powers(count: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    lagrange = [[*np.poly(roots)[::-1], 0] for roots in others]
    weights = [*(np.prod(point - roots) for point, roots in zip(points, others, strict=True)), 1]
    pixels = np.array([*lagrange, np.poly(points)[::-1]])
    return Transforms(pixels, powers(taps) / np.array(weights)[:, None], powers(outputs).T)


def declare(direct: Declaration, problem: Convolution, tile: int) -> Declaration:
    """The `direct` declaration with its sum, which must be the plain convolution, replaced."""
    inputs = placeholders(problem)
    batch, outputs, *size = problem.dst.shape
    grid = [-(-length // tile) for length in size]
    down, across = map(Transforms.of, [tile] * 2, problem.kernel, problem.strides)
    sides = zip(problem.padding, grid, size, problem.strides, strict=True)
    whole = tuple((left, right + (n * tile - length) * s) for (left, right), n, length, s in sides)
    image, wei = dequantized(inputs, "src"), filters(problem, inputs)
    src, channels, (sh, sw) = padded(image, whole), problem.src.shape[1], problem.strides

    def product(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
        (n, o, y, x), (dy, dx, c) = at, k
        pixel = read(padded(image, problem.padding), n, c, y * sh + dy, x * sw + dx)
        return pixel * read(wei, 0, o, c, dy, dx)

    finish = around_sum(direct, [*problem.kernel, channels], product, "a plain convolution")

    pixels = compute(
        [batch, *grid, channels, down.pixels.shape[1], across.pixels.shape[1]],
        lambda n, ty, tx, c, y, x: read(src, n, c, ty * tile * sh + y, tx * tile * sw + x),
        "pixels",
    )
    a = _transformed(pixels, down.pixels, across.pixels, "src")
    b = _transformed(wei, down.taps, across.taps, "wei")
    products = summed(
        [batch, *grid, outputs, *shape_of(a)[-2:]],
        [channels],
        lambda at, c: read(a, *at[:3], *c, *at[4:]) * read(b, 0, at[3], *c, *at[4:]),
        "products",
    )
    total = _transformed(products, down.outputs, across.outputs, "dst")

    def value(n: Expr, o: Expr, y: Expr, x: Expr) -> Expr:
        return finish((n, o, y, x), read(total, n, y // tile, x // tile, o, y % tile, x % tile))

    return Declaration(problem, {"dst": compute(problem.dst.shape, value, "result")})


def _transformed(
    squares: Tensor, down: NDArray[np.float64], across: NDArray[np.float64], name: str
) -> Tensor:
    """`down @ square @ across.T`, over the last two axes."""
    *outer, _, width = shape_of(squares)
    half = compute(
        [*outer, len(down), width],
        lambda *at: _row_times(down, at[-2], lambda y: read(squares, *at[:-2], y, at[-1])),
        f"{name}_half",
    )
    return compute(
        [*outer, len(down), len(across)],
        lambda *at: _row_times(across, at[-1], lambda x: read(half, *at[:-1], x)),
        f"{name}_transformed",
    )


def _row_times(matrix: NDArray[np.float64], row: Expr, vector: Callable[[int], Expr]) -> Expr:
    """Once the row is a constant, its zeros cost nothing: adding -0.0 changes no float."""

    def term(column: int) -> Expr:
        entry = tirx.const(0, "float32")
        for i in np.flatnonzero(matrix[:, column]):
            entry = tirx.Select(row.equal(int(i)), tirx.const(matrix[i, column], "float32"), entry)
        return tirx.Select(entry.equal(0), tirx.const(-0.0, "float32"), entry * vector(column))

    return reduce(tirx.Add, map(term, range(matrix.shape[1])))
