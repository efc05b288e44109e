"""The gradient of a layer's weights, as a contraction that sums over samples and pixels."""

from dataclasses import replace

from tilewright.dsl.expr import (
    Var,
    constant_of,
    is_binary,
    simplify,
    stride_of,
    substitute,
    variables,
)
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.patterns.contraction import Axes, Contraction
from tilewright.dsl.patterns.matching import require
from tilewright.dsl.patterns.window import Slide, conjuncts


def weight_gradient(declaration: Declaration) -> Contraction:
    """A's channels are the rows and the groups are the batch. The columns are B's taps and then its
    channels, but for an inner product whose src has them the other way round."""
    op = Contraction.of(declaration.only("diff_wei"))
    in_a, in_b = variables(op.a.value()), variables(op.b.value())

    def among(wanted: set[Var]) -> dict[Var, int]:
        return {var: extent for var, extent in op.output_axes.items() if var in wanted}

    rows, columns = among(in_a - in_b), list(among(in_b - in_a).items())
    src = op.problem.inputs["src"]
    if op.problem.driver != "backward.ip" or src.order[-1] == 1:
        columns = columns[1:] + columns[:1]
    batch = among(op.extents.keys() - (in_a ^ in_b))
    return replace(op, batch=Axes(batch), m=Axes(rows), n=Axes(dict(columns)))


def gradient_slide(op: Contraction) -> Slide:
    """How the window moves along the last axis, in the gradient of a convolution's weights.

    Both factors must be plain elements of their images, so that taps can share what is loaded.
    """
    require(all(f.type and f.zero is None for f in (op.a, op.b)), "the images are read as they are")
    (*_, (position, outputs)), (*_, (tap, taps), _) = op.k.extents.items(), op.n.extents.items()
    _, at = op.b.source()
    stride, dilation = (stride_of(at[-1], var) or 0 for var in (position, tap))
    along = {position: position + dilation, tap: tap - stride}
    indices = [*at, *(c.a - c.b if is_binary(c) else c for c in conjuncts(op.b.inside))]
    still = all(constant_of(simplify(substitute(i, along) - i)) == 0 for i in indices)
    still &= min(stride, dilation) > 0 and not variables([op.b.scale]) & along.keys()
    require(still, "B is the same for all that read a pixel")
    return Slide(position, outputs, stride, tap, taps, dilation)
