"""The patch of src that a task's windows cover: padded, channels last, in the instruction's type.

Every tap reads it at constant strides, so a pixel is copied once, and not once for each tap. For
tile registers, merged taps are then spread into `windows`, a row for each output.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.dsl import lang
from tilewright.dsl.lang import Axis, Dim, Expr, Span, Tile, all_of, guarded, word_of
from tilewright.problems.sizes import smaller
from tilewright.schedules.cpu.conv.image import FEW_CHANNELS
from tilewright.targets.sizes import ceil_div, round_up


class _Reach(NamedTuple):
    """What a task spans of one spatial axis, and the current output and tap along it."""

    span: Span
    output: Expr
    tap: Expr


class _Part(NamedTuple):
    """Some axes of the patch, where a tile reads along them, and what lies at their position."""

    axes: list[Axis]
    read: list[Expr]
    reader: dict[lang.Var, Expr]
    exists: Expr | None


class Patch(lang.ReadA):
    """A src that is `channels_first` is transposed in registers on its way in."""

    op: lang.TiledConvolution

    def __init__(self, op: lang.TiledConvolution, channels_first: bool) -> None:
        super().__init__(op)
        self._channels_first = channels_first
        self._windows: lang.Stage | None = None
        self._squares: lang.Transpose | None = None

    def load(self, t: Tile) -> Expr:
        op, mma = self.op, self.op.mma
        walks = [(), (*t.lo, *t.line), (t.mo, t.mt, t.mi, *t.row)]
        *across, along = map(self._reach, op.slides, walks[-len(op.slides) :])
        parts = [_line(*reach) for reach in across]
        if op.wrapped:
            parts[-1] = self._wrapped_pixels(t)
        else:
            parts.append((self._merged_pixels if op.merged else self._pixels)(t, along))
        reader = {var: value for part in parts for var, value in part.reader.items()}
        value = replace(op.a, at=op.at | reader).value()
        value = guarded(all_of(part.exists for part in parts), value)
        task = [op.batch, *t.lo, t.mo]
        axes = [*task, *(axis for part in parts for axis in part.axes)]
        value = self._by_squares(axes, value) if self._channels_first else value
        held = self._patch = op.loops.stage("patch", axes, value)

        *at, k = [lang.index(axis.var) for axis in task] + [i for part in parts for i in part.read]
        if op.merged > 1:
            return self._whole_windows(t, at, k)
        if t.row and op.merged:
            held = self._windows = self._spread(t, axes[:-1], along)
            at, k = [*at, t.mt.var, t.mi.var, t.row[0].var], op.k.index
        if t.row:
            return word_of([held.buffer[*at, k + d] for d in range(mma.k_pack)], mma.a.bits)
        k_group = lang.word_at(held.buffer, [*at, k], mma.k_pack)
        if op.merged and mma.accumulator.kind == "float" and op.k.bound % mma.k_pack:
            # The last group ends in the next pixel, whose NaN no weight of zero would cancel.
            kept = [guarded(t.ki.inside(d), lang.constant(-1, "int32")) for d in range(mma.k_pack)]
            k_group &= word_of(kept, mma.a.bits)
        return self.in_register(t, k_group)

    def place(self, p: lang.Plan, t: Tile, acc: lang.Stage) -> None:
        """Copy a task's patch before its first tile."""
        super().place(p, t, acc)
        op, patch, windows, (*_, outer, run) = self.op, self._patch, self._windows, self._patch.axes
        per_line, lanes = lang.LINE * 8 // op.mma.a.bits, op.mma.n * op.mma.k_pack
        if op.merged > 1 and windows:
            by_line = t.order.index(t.line[0]) < t.order.index(t.nt) or t.nt.extent == 1
            p.compute_at(windows, acc, t.line[0] if by_line and t.ko.extent == 1 else t.no)
            p.compute_at(patch, acc, t.no)
            p.peel(windows, windows.axes[-3], range(0))
            p.vectorize(windows, windows.axes[-1], lanes)
        else:
            p.compute_at(windows or patch, acc, t.no)
        if op.merged == 1 and windows:
            p.compute_at(patch, windows, t.no if outer is t.mo else outer)
            p.vectorize(windows, windows.axes[-1], lanes)
        if not op.merged and run.extent >= 8 * per_line:
            p.storage_align(patch, outer, per_line)
        if self._squares:
            self._squares.place(p, patch, patch.axes[-3])
            lanes = op.mma.n
        elif windows and op.channels >= FEW_CHANNELS:  # A group's pixels may lie apart.
            lanes = op.channels
        p.vectorize(patch, run, lanes)

    def _spread(self, t: Tile, lines: list[Axis], along: _Reach) -> lang.Stage:
        """Rows that overlapped would straddle cache lines, and end in another pixel's NaN."""
        op, patch, k = self.op, self._patch, self._run(t, 0)
        value = patch({patch.axes[-1]: along.output * along.span.steps[0] * op.channels + k.var})
        axes = [*lines, t.mt, t.mi, *t.row, k]
        return op.loops.stage("windows", axes, guarded(_below(k, op.k.bound), value))

    def _whole_windows(self, t: Tile, at: list[Expr], k: Expr) -> Expr:
        """Tiles whose rows each have all the lines of a window, one after another."""
        op, mma, patch = self.op, self.op.mma, self._patch
        count, room = ceil_div(op.k.bound, mma.k), round_up(op.k.bound, t.ko.unit) // mma.k
        step, lane = Axis("step", Dim("step", count), None, 1, room), Dim("c", mma.k).whole()
        position, planes = step.var * mma.k + lane.var, patch.axes[3:-2]
        read = [*at[:3], *(plane.var for plane in planes), at[-1], k]
        value = lang.substitute(patch.buffer[*read], {op.k.index: position})
        axes = [*patch.axes[:-2], *t.line, t.mt, t.mi, step, *t.row, lane]
        self._windows = op.loops.stage("windows", axes, guarded(position < op.k.bound, value))
        moved = {step: op.k.index // mma.k} | dict(zip(planes, at[3:-1], strict=True))
        values = [self._windows(moved | {lane: op.k.index % mma.k + d}) for d in range(mma.k_pack)]
        return word_of(values, mma.a.bits)

    def _by_squares(self, axes: list[Axis], value: Expr) -> Expr:
        op, (*outer, pixel, channel) = self.op, axes

        def element(c: Expr, x: Expr) -> Expr:
            return lang.substitute(value, {channel.var: c, pixel.var: x})

        shape = channel.dim.bound, pixel.extent
        self._squares = lang.Transpose(op.loops, "src", outer, shape, element, op.mma.n)
        return self._squares(channel.var, pixel.var)

    def _reach(self, slide: lang.Slide, walk: Sequence[Axis]) -> _Reach:
        tap = self.op.at[slide.tap]
        if not walk:
            return _Reach(Span(slide, self.op.at[slide.position], 1), lang.index(0), tap)
        block, *inner = walk
        return _Reach(Span(slide, block.start, block.unit), block.dim.position(inner), tap)

    def _pixels(self, t: Tile, along: _Reach) -> _Part:
        """[phase of the stride][pixel][channel], so that a tile's rows follow each other."""
        op, (span, output, tap) = self.op, along
        stride, offset = span.steps[0] or 1, tap * span.steps[1]
        phase = Dim("phase", stride).whole()
        step = Dim("x", ceil_div(_needed(span), stride)).whole()
        channel, pixel = self._run(t, 0), step.var * stride + phase.var
        return _Part(
            [phase, step, channel],
            [offset % stride, output + offset // stride, op.k.index],
            span.reader(pixel) | {op.channel: channel.var},
            all_of([span.exists(pixel, step.extent * stride), _below(channel, op.channels)]),
        )

    def _wrapped_pixels(self, t: Tile) -> _Part:
        """[phases of both strides][pixel][channel], with pixels numbered as the rows of M are."""
        op, pitch = self.op, self.op.pitch
        spans = [Span(slide, lang.index(0), slide.outputs) for slide in op.slides[-2:]]
        strides = [span.steps[0] or 1 for span in spans]
        reaches = [span.steps[1] * (span.slide.taps - 1) for span in spans]
        further = reaches[0] // strides[0] * pitch + reaches[1] // strides[1]
        step, channel = Dim("x", t.mo.unit + further).whole(), self._run(t, 0)
        at, row = t.mo.start + step.var, op.m.position([t.mt, t.mi, *t.row])
        phases: list[Axis] = []
        reader: dict[lang.Var, Expr] = {op.channel: channel.var}
        read, tests = [], []
        axes = zip(spans, strides, reaches, (at // pitch, at % pitch), (pitch, 1), strict=True)
        for span, stride, reach, output, unit in axes:
            phases.append(phase := Dim(f"phase{len(phases)}", min(stride, reach + 1)).whole())
            pixel, offset = output * stride + phase.var, op.at[span.slide.tap] * span.steps[1]
            read.append(offset % stride)
            row += offset // stride * unit
            reader |= span.reader(pixel)
            tests.append(pixel < span.length)
        exists = all_of([*tests, _below(channel, op.channels)])
        return _Part([*phases, step, channel], [*read, row, op.k.index], reader, exists)

    def _merged_pixels(self, t: Tile, along: _Reach) -> _Part:
        """One run of all the pixels' channels."""
        op, span, channels = self.op, along.span, self.op.channels
        start, line = (span.count - 1) * span.steps[0] * channels, span.slide.taps * channels
        run = Dim("c", start + line).whole() if op.merged > 1 else self._run(t, start)
        pixel, k = run.var // channels, op.k.index % line if op.merged > 1 else op.k.index
        return _Part(
            [run],
            [along.output * span.steps[0] * channels + k],
            span.reader(pixel) | {op.channel: run.var % channels},
            span.exists(pixel, ceil_div(run.dim.bound, channels)),
        )

    def _run(self, t: Tile, start: int) -> Axis:
        """Values up to the last step of a sum from `start`, with room for whole blocks of K."""
        k = self.op.k.bound
        length = start + round_up(k, self.op.mma.k)
        return Axis("c", Dim("c", length), None, 1, start + round_up(k, t.ko.unit))


def _line(span: Span, output: Expr, tap: Expr) -> _Part:
    line = Dim("y", _needed(span)).whole()
    exists = span.exists(line.var, span.length)
    return _Part([line], [span.pixel(output, tap)], span.reader(line.var), exists)


def _needed(span: Span) -> int:
    """The pixels to copy. An image whose size varies may be smaller than one task's block."""
    outputs, taps = span.slide.outputs, span.slide.taps
    if isinstance(outputs, int):
        return span.length
    return smaller(span.length, (outputs - 1) * span.steps[0] + (taps - 1) * span.steps[1] + 1)


def _below(axis: Axis, end: int) -> Expr | None:
    return axis.var < end if end < axis.dim.bound else None
