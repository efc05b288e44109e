"""A convolution's A, gathered by TMA from the image: no im2col matrix is ever stored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod

from tvm import tirx

from tilewright.dsl.cuda import operands, tma
from tilewright.dsl.cuda.grid import Grid, TensorMap
from tilewright.dsl.cuda.operands import Operand
from tilewright.dsl.cuda.tma import ALONE, SharedTile
from tilewright.dsl.expr import (
    Expr,
    Tensor,
    as_read,
    compute,
    index,
    read,
    simplify,
    stride_of,
    substitute,
    unflatten,
    variables,
)
from tilewright.dsl.gpu.grid import GlobalTensor
from tilewright.dsl.gpu.loops import Loops
from tilewright.dsl.gpu.tiles import Multicast
from tilewright.dsl.patterns.contraction import Axes, Contraction
from tilewright.dsl.patterns.matching import refusal, require, same
from tilewright.problems.dtypes import DType
from tilewright.problems.tensor import Layout
from tilewright.targets.cuda.hardware import LINE
from tilewright.targets.sizes import ceil_div

_STRIDE_BITS = 128


@dataclass(frozen=True)
class _Axis:
    """Output `o` and tap `t` read the input at `start + o * stride + t * dilation`."""

    inputs: int
    outputs: int
    taps: int
    start: int
    stride: int
    dilation: int

    @property
    def end(self) -> int:
        """Where the last window starts, relative to the last input."""
        return self.start + (self.outputs - 1) * self.stride - (self.inputs - 1)


class Im2col(Operand):
    """Rows are output pixels, and a step along the sum is `k_tile` channels under one tap."""

    def __init__(
        self, image: GlobalTensor, axes: Sequence[_Axis], channels: int, k_tile: int
    ) -> None:
        """`channels` are those of one group; the batch index is the group."""
        super().__init__(tma.Matrix(image, channels, (1, 0)), k_tile)
        self._image, self._axes, self._channels, self.trimmed = image, axes, channels, False
        self.k_tiles = prod(axis.taps for axis in axes) * ceil_div(channels, k_tile)

    def load(
        self,
        grid: Grid,
        tile: SharedTile,
        at: Sequence[Expr],
        barrier: Expr,
        multicast: Multicast = ALONE,
    ) -> None:
        (group, row, k), axes, pixels = at[:3], self._axes, tile.lines // multicast.count
        image, *pixel = unflatten(
            row + multicast.rank * pixels, [1, *(axis.outputs for axis in axes)]
        )
        blocks = ceil_div(self._channels, self.k_tile)
        *taps, block = unflatten(k // self.k_tile, [*(axis.taps for axis in axes), blocks])
        corner = [axis.start + o * axis.stride for axis, o in zip(axes, pixel, strict=True)]
        offsets = [t * axis.dilation for axis, t in zip(axes, taps, strict=True)]
        coordinates = [group * self._channels + block * self.k_tile, *corner[::-1], image]
        target = tile.address + tile.offset(multicast.rank * pixels, 0)
        tma.fetch(grid, self._map(pixels), target, coordinates, barrier, multicast, offsets[::-1])

    def _map(self, pixels: int) -> TensorMap:
        spec, axes = self._image.spec, self._axes[::-1]
        outward = [*reversed(range(2, len(spec.shape))), 0]
        return TensorMap(
            self._image,
            (spec.shape[1], *(spec.shape[dim] for dim in outward)),
            tuple(spec.layout.strides[dim] for dim in outward),
            (self.k_tile, pixels),
            LINE,
            (1, *(axis.stride for axis in axes), 1),
            (tuple(axis.start for axis in axes), tuple(axis.end for axis in axes)),
        )


def windowed(
    loops: Loops[Grid], op: Contraction, type: DType, k_tile: int
) -> tuple[Operand, Operand]:
    """Both operands of a sum over taps and then channels. Each tap's channels fill whole steps."""
    if (found := as_read(op.a.quantized)) is None:
        raise refusal("A is an element of an image")
    (image, (_, _, *pixel)), (*taps, channel) = found, op.k.extents
    group = Axes({var: n for var, n in op.batch.extents.items() if n > 1}).flat()
    window = [op.at[0], group * op.k.extents[channel] + channel]
    place, channels = _channels_last(loops, image), op.k.extents[channel]
    outputs = loops.places[op.output].spec.shape[2:]
    axes = []
    for dim, (x, o, t) in enumerate(zip(pixel, op.at[2:], taps, strict=True)):
        start = int(simplify(substitute(x, dict.fromkeys(variables(x), index(0)))))
        steps = [abs(stride_of(x, var) or 1) for var in (o, t)]
        window.append(start + o * steps[0] + t * steps[1])
        axes.append(_Axis(place.spec.shape[2 + dim], outputs[dim], op.k.extents[t], start, *steps))
    extents = {**op.batch.extents, **op.m.extents, **op.n.extents, **op.k.extents}
    require(same(op.a.quantized, image(*window), extents), "a window slides over the image")
    padded = Axes({**op.k.extents, channel: ceil_div(channels, k_tile) * k_tile})
    weights = tirx.if_then_else(channel < channels, op.b.quantized, 0)
    return (
        Im2col(place, axes, channels, k_tile),
        operands.copied(loops, op, weights, op.n, padded, type, k_tile),
    )


def _channels_last(loops: Loops[Grid], image: Tensor) -> GlobalTensor:
    """The image as it lies, if each pixel's channels start on a vector; otherwise such a copy."""
    place = loops.places[image.name]
    spec, vector = place.spec, _STRIDE_BITS // place.spec.type.bits
    outer, inner, *spatial = spec.layout.strides
    if not spec.layout.blocks and inner == 1 and all(s % vector == 0 for s in (outer, *spatial)):
        return place
    images, channels, *size = spec.shape
    room = (images, ceil_div(channels, vector) * vector, *size)
    layout = Layout.dense(room, [0, *range(2, len(room)), 1])
    copy = loops.allocate(replace(spec, layout=layout))
    loops.store_elements(compute(spec.shape, partial(read, image), "channels_last"), copy)
    return copy
