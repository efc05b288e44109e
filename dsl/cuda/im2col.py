"""A convolution's windows, gathered by TMA from the image: no im2col matrix is ever stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import prod

from tvm import tirx

from tilewright.dsl.cuda import operands, tma
from tilewright.dsl.cuda.grid import Grid, TensorMap
from tilewright.dsl.cuda.operands import Operand
from tilewright.dsl.cuda.tma import ALONE, SharedTile
from tilewright.dsl.expr import (
    Expr,
    Tensor,
    Var,
    all_of,
    as_read,
    cast,
    compute,
    guarded,
    index,
    read,
    reads_in,
    simplify,
    stride_of,
    substitute,
    unflatten,
    variables,
)
from tilewright.dsl.gpu.evaluate import Evaluator
from tilewright.dsl.gpu.grid import GlobalTensor
from tilewright.dsl.gpu.loops import Loops
from tilewright.dsl.gpu.statements import bind, select
from tilewright.dsl.gpu.tiles import Multicast
from tilewright.dsl.patterns.contraction import Axes, Contraction, Factor
from tilewright.dsl.patterns.matching import refusal, require, same
from tilewright.dsl.patterns.window import conjuncts
from tilewright.problems.dtypes import DType
from tilewright.problems.tensor import Layout
from tilewright.targets.cuda.hardware import LINE
from tilewright.targets.sizes import ceil_div

_STRIDE_BITS = 128


@dataclass(frozen=True)
class _Axis:
    """Output `o` reads the input at `start + o * stride + offset`. The offset is never negative,
    and depends on the tap and, in a deconvolution, on the residue of the stride."""

    inputs: int
    outputs: int
    start: int
    stride: int
    offset: Expr

    @property
    def end(self) -> int:
        """Where the last window starts, relative to the last input."""
        return self.start + (self.outputs - 1) * self.stride - (self.inputs - 1)


class _Windows:
    """A factor that reads an image at `pixels` (a sample, then positions) and at `window` (taps,
    then a channel of the group). A line of a panel is 128 bytes of channels under one tap."""

    def __init__(
        self, loops: Loops[Grid], op: Contraction, factor: Factor, pixels: Axes, window: Axes
    ) -> None:
        if (found := as_read(factor.quantized)) is None:
            raise refusal("a factor is an element of an image")
        (image, (_, plane, *at)), (*self.taps, self.channel) = found, window.extents
        self.image, self._batch = _channels_last(loops, image), op.batch
        self.channels, self._width = window.extents[self.channel], LINE * 8 // self.type.bits
        self.blocks = ceil_div(self.channels, self._width)
        self.padded = Axes({**window.extents, self.channel: self.blocks * self._width})
        extents, (sample, *positions) = op.extents | dict(op.k.extents), pixels.extents
        self._groups = Axes({v: n for v, n in op.batch.extents.items() if v in variables(plane)})
        require(len(positions) == len(at), "a window slides along each axis of the image")
        planes = sample, self._groups.flat() * self.channels + self.channel
        require(same(factor.quantized, image(*planes, *at), extents), "each group has its channels")
        self._axes, others = [], {v: extents[v] for v in (*self.taps, *op.batch.extents)}
        for x, o, size in zip(at, positions, self.image.spec.shape[2:], strict=True):
            first, stride = simplify(substitute(x, {o: index(0)})), stride_of(x, o) or 0
            slides = stride > 0 and variables(first) <= others.keys() and not reads_in(first)
            require(slides, "a window slides over the image")
            start = _least(first, {var: others[var] for var in variables(first)})
            self._axes.append(_Axis(size, extents[o], start, stride, simplify(first - start)))

    @property
    def type(self) -> DType:
        return self.image.spec.type

    @property
    def steps(self) -> list[int]:
        """The number of taps along each axis, and of panels under one."""
        return [*(self.padded.extents[tap] for tap in self.taps), self.blocks]

    def fetch(
        self, grid: Grid, tile: SharedTile, at: Sequence[Expr], barrier: Expr, multicast: Multicast
    ) -> None:
        """Start filling a tile from `at`: a batch index, a pixel, and a place in the window."""
        (batch, row, place), axes, pixels = at, self._axes, tile.lines // multicast.count
        image, *pixel = unflatten(row + multicast.rank * pixels, [1, *(a.outputs for a in axes)])
        corner = [axis.start + o * axis.stride for axis, o in zip(axes, pixel, strict=True)]
        known = self._batch.at(batch)
        group = batch if self._groups.size == self._batch.size else self._groups.flat()
        for panel in range(tile.panels):
            number = place // self._width + panel
            number = tirx.min(number, prod(self.steps) - 1) if panel else number
            *taps, block = unflatten(number, self.steps)
            known |= dict(zip(self.taps, taps, strict=True))
            offsets = [grid.evaluate(axis.offset, known) for axis in axes[::-1]]
            first = group if group is batch else cast(grid.evaluate(group, known), "int32")
            coordinates = [first * self.channels + block * self._width, *corner[::-1], image]
            target = tile.address + tile.offset(multicast.rank * pixels, panel * LINE)
            tma.fetch(grid, self._map(pixels), target, coordinates, barrier, multicast, offsets)

    def _map(self, pixels: int) -> TensorMap:
        spec, axes = self.image.spec, self._axes[::-1]
        outward = [*reversed(range(2, len(spec.shape))), 0]
        return TensorMap(
            self.image,
            (spec.shape[1], *(spec.shape[dim] for dim in outward)),
            tuple(spec.layout.strides[dim] for dim in outward),
            (self._width, pixels),
            LINE,
            (1, *(axis.stride for axis in axes), 1),
            (tuple(axis.start for axis in axes), tuple(axis.end for axis in axes)),
        )


class Im2col(Operand):
    """A, whose rows are pixels and whose K runs over the window. If `transposed`, it is B of the
    gradient of weights, whose columns run over the window and whose K runs over pixels."""

    def __init__(self, op: Contraction, windows: _Windows, k_tile: int, transposed: bool) -> None:
        matrix = tma.Matrix(windows.image, windows.padded.size, (op.k.size, 0))
        super().__init__(matrix, k_tile, transposed)
        self._op, self._windows, self.trimmed = op, windows, False

    def load(
        self,
        grid: Grid,
        tile: SharedTile,
        at: Sequence[Expr],
        barrier: Expr,
        multicast: Multicast = ALONE,
    ) -> None:
        batch, outer, k = at[:3]
        if self.transposed:  # A tile that only fills up its cluster lies past the last tap.
            outer, k = k, tirx.min(outer, self.matrix.width - 1)
        self._windows.fetch(grid, tile, (batch, outer, k), barrier, multicast)

    def depth(self, evaluate: Evaluator, batch: Expr) -> Expr:
        return tirx.max(prod(count for _, count in self._spans(evaluate, batch)), 1)

    def needed(self, evaluate: Evaluator, batch: Expr, number: Expr) -> Expr:
        step, unit = cast(0, "int32"), 1
        for (first, count), size in zip(
            self._spans(evaluate, batch)[::-1], self._windows.steps[::-1], strict=True
        ):
            count = tirx.max(count, 1)
            step += tirx.min(first + tirx.truncmod(number, count), size - 1) * unit
            number, unit = tirx.truncdiv(number, count), unit * size
        return bind(step)

    def _spans(self, evaluate: Evaluator, batch: Expr) -> list[tuple[Expr, Expr]]:
        """For each of the window's `steps`, the first that is needed and how many are. Where a
        stride does not divide a deconvolution's kernel, some residues have no first tap."""
        op, (*sizes, blocks), spans = self._op, self._windows.steps, []
        for tap, size in zip(self._windows.taps, sizes, strict=True):
            own = {tap, *op.batch.extents}
            exists = all_of(c for c in conjuncts(op.b.inside) if variables(c) <= own)
            known = op.batch.at(batch) | {tap: index(0)}
            first = 0 if exists is None else select(evaluate(exists, known), 0, 1)
            spans.append((first, size - first))
        return [*spans, (0, blocks)]


def windowed(
    loops: Loops[Grid], op: Contraction, type: DType, k_tile: int
) -> tuple[Operand, Operand]:
    """Both operands of a sum over taps and then channels. Each tap's channels fill whole steps."""
    own = variables(op.at) & variables(op.a.quantized) - variables(op.b.value())
    order = [var for i in op.at for var in variables(i) & own]
    windows = _Windows(loops, op, op.a, Axes({var: op.extents[var] for var in order}), op.k)
    require(k_tile * type.bits == 8 * LINE, f"a step along K has {LINE} bytes")
    weights = guarded(windows.channel < windows.channels, guarded(op.b.inside, op.b.quantized))
    return (
        Im2col(op, windows, k_tile, transposed=False),
        operands.copied(loops, op, weights, op.n, windows.padded, type, k_tile),
    )


def gradient_windows(
    loops: Loops[Grid], op: Contraction, type: DType, k_tile: int
) -> tuple[Contraction, Operand]:
    windows = _Windows(loops, op, op.b, op.k, op.n)
    require(windows.type is type and type.bits == 16, "the image has 16 bits")
    if windows.padded.size > op.n.size:
        exists = all_of([op.where, windows.channel < windows.channels])
        op = replace(op, n=windows.padded, where=exists)
    return op, Im2col(op, windows, k_tile, transposed=True)


def _least(value: Expr, extents: Mapping[Var, int]) -> int:
    points = (dict(zip(extents, at, strict=True)) for at in product(*map(range, extents.values())))
    return min(int(simplify(substitute(value, point))) for point in points)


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
