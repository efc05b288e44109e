"""A convolution's image, with each pixel's channels in whole vectors."""

from dataclasses import replace

from tilewright.dsl.cuda.grid import Grid
from tilewright.dsl.expr import (
    Expr,
    all_of,
    compute,
    constant_of,
    guarded,
    index,
    read,
    simplify,
    substitute,
)
from tilewright.dsl.gpu.evaluate import VECTOR_BITS, is_contiguous
from tilewright.dsl.gpu.loops import Loops
from tilewright.dsl.patterns.contraction import Axes, Contraction
from tilewright.dsl.patterns.matching import require
from tilewright.problems.tensor import Layout, TensorSpec
from tilewright.targets.sizes import ceil_div


def channels_last(loops: Loops[Grid], op: Contraction) -> Contraction:
    of_weights = op.output == "diff_wei"
    factor, window = (op.b, op.n) if of_weights else (op.a, op.k)
    (image, at), (*_, (channel, channels)) = factor.source(), window.extents.items()
    spec = loops.place(image).spec
    lanes = VECTOR_BITS // spec.type.bits
    padded = ceil_div(channels, lanes) * lanes
    if padded == channels and is_contiguous(spec, at, channel, lanes):
        return op
    group = simplify(substitute(at[1], {channel: index(0)}) // channels)
    require(constant_of(simplify(at[1] - group * channels - channel)) == 0, "groups are adjacent")

    def element(n: Expr, c: Expr, *pixel: Expr) -> Expr:
        if padded == channels:
            return read(image, n, c, *pixel)
        own = c // padded * channels + c % padded
        return guarded(c % padded < channels, read(image, n, own, *pixel))

    shape = (spec.shape[0], spec.shape[1] // channels * padded, *spec.shape[2:])
    copy, order = compute(shape, element, "channels_last"), [0, *range(2, len(shape)), 1]
    place = loops.allocate(TensorSpec(shape, spec.type, Layout.dense(shape, order)))
    loops.store_elements(copy, place)
    loops.places[copy] = place
    factor = replace(factor, quantized=copy(at[0], group * padded + channel, *at[2:]))
    window = Axes({**window.extents, channel: padded})
    real = channel < channels if padded > channels else None
    if of_weights:
        return replace(op, b=factor, n=window, where=all_of([op.where, real]))
    return replace(op, a=factor, b=replace(op.b, inside=all_of([op.b.inside, real])), k=window)
