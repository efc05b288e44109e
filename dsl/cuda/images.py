"""A convolution's image, with each pixel's channels in whole vectors."""

from dataclasses import replace

from tilewright.dsl.cuda.grid import Grid
from tilewright.dsl.expr import (
    Expr,
    Tensor,
    all_of,
    compute,
    constant_of,
    guarded,
    index,
    read,
    shape_of,
    simplify,
    substitute,
    variable,
    variables,
)
from tilewright.dsl.gpu.evaluate import VECTOR_BITS, is_contiguous
from tilewright.dsl.gpu.loops import Loops
from tilewright.dsl.patterns.contraction import Axes, Contraction, Factor
from tilewright.dsl.patterns.matching import require
from tilewright.dsl.patterns.window import conjuncts
from tilewright.problems.tensor import Layout, TensorSpec
from tilewright.targets.sizes import round_up


def channels_last(loops: Loops[Grid], op: Contraction, merged: bool) -> Contraction:
    of_weights = op.output == "diff_wei"
    factor, window = (op.b, op.n) if of_weights else (op.a, op.k)
    (image, at), (*_, (channel, channels)) = factor.source(), window.extents.items()
    spec = loops.place(image).spec
    if merged:
        return _merged(loops, op, factor, window, spec)
    lanes = VECTOR_BITS // spec.type.bits
    padded = round_up(channels, lanes)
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
    copy = _stored(loops, compute(shape, element, "channels_last"), spec)
    factor = replace(factor, quantized=copy(at[0], group * padded + channel, *at[2:]))
    real = channel < channels if padded > channels else None
    return _reading(op, factor, Axes({**window.extents, channel: padded}), real)


def _merged(
    loops: Loops[Grid], op: Contraction, factor: Factor, window: Axes, spec: TensorSpec
) -> Contraction:
    """The copy has, for each output along a line, the channels of all that line's taps."""
    (image, at), (*outer, (tap, taps), (channel, channels)) = (
        factor.source(),
        window.extents.items(),
    )
    moving = variables(at[-1]) - {tap}
    require(len(moving) == 1 and spec.shape[1] == channels, "one group slides along a line")
    (position,), run, length = moving, variable("run"), taps * channels
    padded = round_up(length, VECTOR_BITS // spec.type.bits)
    along = [test for test in conjuncts(factor.inside) if variables(test) <= {tap, position}]
    others = [test for test in conjuncts(factor.inside) if not variables(test) & {tap, position}]
    require(len(along + others) == len(conjuncts(factor.inside)), "each axis has its own padding")

    def element(n: Expr, r: Expr, *pixel: Expr) -> Expr:
        value = guarded(all_of(along), read(image, n, r % channels, *pixel[:-1], at[-1]))
        return guarded(r < length, substitute(value, {tap: r // channels, position: pixel[-1]}))

    shape = (spec.shape[0], padded, *spec.shape[2:-1], {**op.extents, **op.k.extents}[position])
    copy = _stored(loops, compute(shape, element, "merged_taps"), spec)
    factor = replace(factor, quantized=copy(at[0], run, *at[2:-1], position), inside=all_of(others))
    op = op.moved({tap: run // channels, channel: run % channels})
    real = run < length if padded > length else None
    return _reading(op, factor, Axes(dict([*outer, (run, padded)])), real)


def _stored(loops: Loops[Grid], copy: Tensor, image: TensorSpec) -> Tensor:
    shape = shape_of(copy)
    layout = Layout.dense(shape, [0, *range(2, len(shape)), 1])
    loops.store_elements(copy, place := loops.allocate(TensorSpec(shape, image.type, layout)))
    loops.places[copy] = place
    return copy


def _reading(op: Contraction, factor: Factor, window: Axes, real: Expr | None) -> Contraction:
    """With the copy in place of the image. The part of the window that is not `real` is padding."""
    if op.output == "diff_wei":
        return replace(op, b=factor, n=window, where=all_of([op.where, real]))
    return replace(op, a=factor, b=replace(op.b, inside=all_of([op.b.inside, real])), k=window)
