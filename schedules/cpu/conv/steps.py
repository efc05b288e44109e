"""The named steps that a convolution's schedule adds to a contraction's."""

from tilewright.dsl.cpu.conv.depthwise import DepthwiseTiles, lanewise_dot
from tilewright.dsl.cpu.conv.frame import ImageSpace
from tilewright.dsl.cpu.conv.tiles import ImageTiles
from tilewright.dsl.cpu.gemm.steps import fuse_epilogue, stage_src
from tilewright.dsl.cpu.gemm.tiles import Tiles
from tilewright.dsl.cpu.memory import LINE
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stage
from tilewright.dsl.expr import all_of, variables
from tilewright.dsl.patterns.window import conjuncts
from tilewright.schedules.cpu.conv.image import FEW_CHANNELS
from tilewright.targets.sizes import ceil_div

MOST_BORDER_TILES, MOST_COPIES = 4, 36
"""How many tiles, and lines of taps in them, are worth their own copy of the inner loop."""


def share_image(p: Plan, t: Tiles, order: str, threads: int) -> None:
    """Give each thread a band of lines; a task keeps a panel of `columns` or a tile of `rows`."""
    tasks, tiles = [*t.lo, t.mo, t.b, t.no], [*t.line, t.mt]
    p.reorder(t.result, *tasks)
    fuse_epilogue(p, t, *([t.nt, *tiles] if order == "columns" else [*tiles, t.nt]))
    p.parallelize(t.result, tasks, threads)


def share_turned_image(p: Plan, t: ImageTiles, output: Stage, threads: int) -> None:
    """The same for a channels-first dst, which is stored a line of a panel at a time."""
    (line,), lanes = t.line, t.frame.lanes
    t.dst_turned.place(p, output, line)
    p.compute_at(t.result, output, line)
    fuse_epilogue(p, t, *([t.nt, line] if t.ko.extent > 1 else []), t.mt)
    p.parallelize(output, output.axes[:4], threads)
    p.vectorize(output, t.pixel, lanes)


def stage_patch(p: Plan, t: ImageTiles) -> None:
    """Copy a task's patch before its first tile."""
    stage_src(p, t, at=t.mt)
    if t.patch is None:
        return
    frame, (*_, outer, run) = t.frame, t.patch.axes
    per_line, codes = LINE * 8 // frame.mma.a.bits, frame.lanes * frame.mma.k_pack
    p.compute_at(t.windows or t.patch, t.result, t.no)
    if t.windows:
        p.compute_at(t.patch, t.windows, t.no if outer is t.mo else outer)
        p.vectorize(t.windows, t.windows.axes[-1], codes)
    if not frame.merged and run.extent >= 8 * per_line:
        p.storage_align(t.patch, outer, per_line)
    if t.src_turned:
        t.src_turned.place(p, t.patch, t.patch.axes[-3])
        codes = frame.lanes
    elif t.windows and frame.channels >= FEW_CHANNELS:  # A group's pixels may lie apart.
        codes = frame.channels
    p.vectorize(t.patch, run, codes)


def skip_padding(p: Plan, t: Tiles, frame: ImageSpace, by_row: bool) -> None:
    """Leave out the taps at which a whole tile is padding, and if `by_row`, those of single rows.

    for mt, kh, kw, r:                 for mt in (first, the interior, last):
        part[r] += src . wei    ->         for kh, if it is inside:
                                               for kw, r in unrolled:
                                                   if (mt, kw, r) is inside: ...      # a constant
    """
    waiting = [*conjuncts(frame.a.inside), *conjuncts(frame.b.inside)]
    unknown = {frame.k.index, frame.m.index, *(tap.dim.index for tap in t.taps)}
    for axis in [*t.taps, t.r] if by_row else t.taps:
        unknown.remove(axis.dim.index)
        if known := [c for c in waiting if not variables(c) & unknown]:
            p.skip_unless(t.part, axis, all_of(known))
        waiting = [c for c in waiting if variables(c) & unknown]
    if not by_row:
        return
    borders, rows = frame.borders[-1], t.mt.unit
    interior = range(ceil_div(borders.first, rows), (borders.last + 1) // rows)
    pieces = 1
    if t.mo.extent == 1 and borders.kinds > 1 and t.mt.extent - len(interior) <= MOST_BORDER_TILES:
        p.peel(t.part, t.mt, interior)
        pieces = t.mt.extent - len(interior[1:])
    if pieces * t.taps[-1].extent <= MOST_COPIES:
        p.unroll(t.part, t.taps[-1])


def load_by_lanes(p: Plan, t: DepthwiseTiles) -> None:
    """Load both operands as vectors, with a line's taps innermost so that they share loads."""
    p.reorder(t.part, t.s, t.u, t.taps[-1])
    for stage, axis in ((t.wei, t.taps[-1]), (t.src, t.r), (t.words, t.r)):
        if stage:
            p.compute_at(stage, t.part, axis)
            p.keep_in_registers(stage)
            p.unroll(stage, t.v)
            p.vectorize(stage, t.lane, t.frame.lanes)
    if t.words:  # only some lanes are read, but they need a whole register
        p.storage_align(t.words, t.v, t.frame.lanes)


def multiply_by_lanes(p: Plan, t: DepthwiseTiles) -> None:
    p.keep_in_registers(t.part)
    p.unroll(t.part, t.r, t.v)
    p.tensorize(t.part, t.lane, lanewise_dot(t.frame.mma, t.frame.lanes))
