"""The gradients of convolution and deconvolution.

A tap joins a pixel of the `coarse` image, the result of a convolution, to one of the `fine` image,
its source. In a deconvolution they change places. The tap's gradient is the sum of their products.
"""

from collections.abc import Sequence

from tilewright.dsl.expr import Expr, compute, index, read, shape_of
from tilewright.dsl.expr.declaration import Declaration, placeholders, summed
from tilewright.kernels.backward.layer import mirrored, with_bias
from tilewright.kernels.conv import padded
from tilewright.problems.drivers.conv import Convolution
from tilewright.problems.gradient import Gradient
from tilewright.problems.primitive import DATA


def declare(problem: Gradient[Convolution]) -> Declaration:
    if problem.direction == DATA:
        return mirrored(problem)
    conv, inputs = problem.forward, placeholders(problem)
    way = 1 if conv.driver == "conv" else -1
    coarse, fine = (inputs["diff_dst"], inputs["src"])[::way]
    fine = padded(fine, conv.padding)
    batch, _, *size = shape_of(coarse)
    rows, columns = (shape_of(image)[1] // conv.groups for image in (coarse, fine))

    def product(at: Sequence[Expr], k: Sequence[Expr]) -> Expr:
        (g, row, column, *tap), (n, *position) = at, k
        axes = zip(position, conv.strides, tap, conv.dilations, strict=True)
        pixel = [x * stride + t * dilation for x, stride, t, dilation in axes]
        factor = read(coarse, n, g * rows + row, *position)
        return factor * read(fine, n, g * columns + column, *pixel)

    total = summed([conv.groups, rows, columns, *conv.kernel], [batch, *size], product)

    def value(*at: Expr) -> Expr:
        g, o, i, *tap = at if conv.has_group_dimension else (index(0), *at)
        return read(total, g, *(o, i)[::way], *tap)

    return with_bias(problem, inputs, compute(conv.wei.shape, value, "result"))
