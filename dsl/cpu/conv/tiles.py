"""A convolution as register tiles: a tile's rows are neighbouring pixels of one line of dst.

A src that lies as the instruction needs it may be read in place. Otherwise each task first copies
the `patch` that its windows cover: padded, channels last and in the instruction's codes. Every tap
then reads it at constant strides. A pixel is copied once, not once for each tap.
For a matrix instruction, merged taps are then spread into `windows`, a row for each output.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from tvm import tirx

from tilewright.dsl.cpu.conv.frame import ImageSpace
from tilewright.dsl.cpu.dims import Axis, Dim
from tilewright.dsl.cpu.gemm.tiles import Blocking, Tiles
from tilewright.dsl.cpu.gemm.weights import PackedWeights
from tilewright.dsl.cpu.intrinsics.words import word_at, word_of
from tilewright.dsl.cpu.memory import Buffer
from tilewright.dsl.cpu.stages import Stage
from tilewright.dsl.cpu.transpose import Transpose
from tilewright.dsl.expr import Expr, Var, all_of, guarded, index, substitute
from tilewright.dsl.patterns.window import Slide, Span
from tilewright.targets.sizes import ceil_div, round_up


class _Part(NamedTuple):
    """Some axes of the patch, where a tile reads along them, and what lies at their position."""

    axes: list[Axis]
    read: list[Expr]
    reader: dict[Var, Expr]
    exists: Expr | None


class ImageTiles(Tiles):
    """A channels-first src is turned on its way into the patch. For such a dst, `result` holds a
    line's sums, and `output` turns them and runs the epilogue along the line's `pixel`s.
    """

    frame: ImageSpace
    patch: Stage | None = None
    windows: Stage | None = None
    output: Stage | None = None

    def __init__(
        self,
        frame: ImageSpace,
        sizes: Blocking,
        line_block: int,
        packed: PackedWeights,
        patch: bool,
        turns: Collection[str],
    ) -> None:
        self._turns = turns
        lines = frame.lines.split(lo=line_block, line=1)
        super().__init__(frame, sizes, packed, patch, False, False, lines)

    def _src(self, copy: bool) -> Expr:
        frame, dot = self.frame, self.frame.mma
        if not copy:
            return super()._src(copy)
        walks = [(), (*self.lo, *self.line), (self.mo, self.mt, self.r, *self.row)]
        reaches = list(map(self._reach, frame.slides, walks[-len(frame.slides) :]))
        lines = [_line(*reach) for reach in reaches[:-1]]
        pixels = (self._merged_pixels if frame.merged else self._pixels)(*reaches[-1])
        parts = [*lines, pixels]
        reader = {var: value for part in parts for var, value in part.reader.items()}
        codes = replace(frame.a, at=frame.at | reader).codes()
        task = [self.b, *self.lo, self.mo]
        axes = [*task, *(axis for part in parts for axis in part.axes)]
        codes = guarded(all_of(part.exists for part in parts), codes)
        self.patch = self.nest.stage(
            "patch", axes, self._turn(axes, codes) if "src" in self._turns else codes
        )
        codes_held: Buffer = self.patch.buffer
        *at, k = [*(axis.var for axis in task), *(i for part in parts for i in part.read)]
        if self.row and frame.merged:
            held = [*task, *(axis for line in lines for axis in line.axes)]
            codes_held = self._windows(self.patch, held, reaches[-1])
            at, k = [*at, self.mt.var, self.r.var, self.row[0].var], frame.k.index
        if self.row:
            fields = [codes_held[*at, k + d] for d in range(dot.k_pack)]
            return word_of(fields, dot.a.bits)
        word = word_at(codes_held, [*at, k], dot.k_pack)
        if frame.merged and dot.accumulator.kind == "float" and frame.k.bound % dot.k_pack:
            # The last word ends in the next pixel, whose NaN no weight of zero would cancel.
            kept = [guarded(self.u.inside(d), tirx.const(-1, "int32")) for d in range(dot.k_pack)]
            word &= word_of(kept, dot.a.bits)
        self.src = self.nest.stage("src", [*self._strip, *self.steps, self.r], word)
        return self.src()

    def _windows(self, patch: Stage, lines: list[Axis], reach: tuple[Span, Expr, Expr]) -> Buffer:
        """Rows that overlapped would straddle cache lines, and end in another pixel's NaN."""
        (span, output, _), k = reach, self._run(0)
        code = patch({patch.axes[-1]: span.pixel(output, 0) * self.frame.channels + k.var})
        axes = [*lines, self.mt, self.r, *self.row, k]
        self.windows = self.nest.stage(
            "windows", axes, guarded(_below(k, self.frame.k.bound), code)
        )
        return self.windows.buffer

    def _turn(self, axes: list[Axis], codes: Expr) -> Expr:
        *outer, pixel, channel = axes

        def code(c: Expr, x: Expr) -> Expr:
            return substitute(codes, {channel.var: c, pixel.var: x})

        shape = channel.dim.bound, pixel.extent
        self.src_turned = Transpose(self.nest, "src", outer, shape, code, self.frame.lanes)
        return self.src_turned(channel.var, pixel.var)

    def _result(self, axes: list[Axis], total: Expr) -> Stage:
        if "dst" not in self._turns:
            return super()._result(axes, total)
        sums, self.pixel = self.nest.stage("sums", axes, total), self.mo.within("pixel")

        def at(x: Expr, column: Expr) -> Expr:
            moved = {a: x // a.unit % a.extent for a in (self.mt, self.r, *self.row)}
            return sums(moved | {a: column // a.unit % a.extent for a in (self.v, self.lane)})

        outer = [*self.lo, self.mo, self.b, self.no, self.nt, *self.line]
        shape = self.mo.unit, self.nt.unit
        self.dst_turned = Transpose(self.nest, "dst", outer, shape, at, self.frame.lanes)
        total = self.dst_turned(self.pixel.var, self.frame.n.position([self.v, self.lane]))
        self.output = super()._result([*outer, self.v, self.lane, self.pixel], total)
        return sums

    def _reach(self, slide: Slide, walk: Sequence[Axis]) -> tuple[Span, Expr, Expr]:
        """What a task spans of an axis that it walks along, and the current output and tap."""
        tap = self.frame.at[slide.tap]
        if not walk:
            return Span(slide, self.frame.at[slide.position], 1), index(0), tap
        block, *inner = walk
        return Span(slide, block.var * block.unit, block.unit), block.dim.position(inner), tap

    def _pixels(self, span: Span, output: Expr, tap: Expr) -> _Part:
        """[phase of the stride][pixel][channel], so that a tile's rows follow each other."""
        frame, stride, offset = self.frame, span.steps[0] or 1, span.pixel(0, tap)
        phase = Dim("phase", stride).whole()
        step = Dim("x", ceil_div(span.length, stride)).whole()
        channel = self._run(0)
        pixel = step.var * stride + phase.var
        exists = [span.exists(pixel, step.extent * stride), _below(channel, frame.channels)]
        return _Part(
            [phase, step, channel],
            [offset % stride, output + offset // stride, frame.k.index],
            span.reader(pixel) | {frame.channel: channel.var},
            all_of(exists),
        )

    def _merged_pixels(self, span: Span, output: Expr, _: Expr) -> _Part:
        """One run of all the pixels' channels."""
        channels = self.frame.channels
        run = self._run(span.pixel(span.count - 1, 0) * channels)
        pixel = run.var // channels
        return _Part(
            [run],
            [span.pixel(output, 0) * channels + self.frame.k.index],
            span.reader(pixel) | {self.frame.channel: run.var % channels},
            span.exists(pixel, ceil_div(run.dim.bound, channels)),
        )

    def _run(self, start: int) -> Axis:
        """Codes up to the last word of a sum from `start`, with room for whole blocks of it."""
        dot, depth = self.frame.mma, self.frame.k.bound
        length = start + round_up(depth, dot.k_pack * dot.k_groups)
        return Axis("c", Dim("c", length), None, 1, start + round_up(depth, self.ko.unit))


def _line(span: Span, output: Expr, tap: Expr) -> _Part:
    line = Dim("y", span.length).whole()
    exists = span.exists(line.var, span.length)
    return _Part([line], [span.pixel(output, tap)], span.reader(line.var), exists)


def _below(axis: Axis, end: int) -> Expr | None:
    return axis.var < end if end < axis.dim.bound else None
