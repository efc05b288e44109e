"""The named steps that a convolution's schedule adds to a contraction's."""

from tilewright.dsl.cpu.conv.slides import conjuncts
from tilewright.dsl.cpu.conv.tiles import ImageTiles
from tilewright.dsl.cpu.gemm.steps import stage_src
from tilewright.dsl.cpu.memory import LINE
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.expr import all_of, variables


def stage_patch(p: Plan, t: ImageTiles) -> None:
    """Copy a task's patch before its first tile."""
    if t.patch is None:
        stage_src(p, t, at=t.ko if t.ko.extent > 1 else t.no)
        return
    *_, pixel, run = t.patch.axes
    per_line = LINE * 8 // t.frame.dot.left.bits
    p.compute_at(t.patch, t.result, t.no)
    if not t.frame.merged and run.extent >= 8 * per_line:
        p.skew(t.patch, pixel, per_line)
    p.vectorize(t.patch, run, t.frame.lanes * t.frame.dot.depth)


def skip_padding(p: Plan, t: ImageTiles, by_row: bool) -> None:
    """Leave out the taps at which a whole tile is padding, and if `by_row`, those of single rows.

    for mt, kh, kw, r:                 for mt in unrolled, kh:
        part[r] += src . wei    ->         if kh is inside:
                                               for kw, r in unrolled:
                                                   if (mt, kw, r) is inside: ...      # a constant
    """
    frame = t.frame
    waiting = [*conjuncts(frame.left.inside), *conjuncts(frame.right.inside)]
    loops = [*t.taps, t.r] if by_row else t.taps
    unknown = {frame.depth.index, frame.rows.index, *(tap.dim.index for tap in t.taps)}
    for axis in loops:
        unknown.remove(axis.dim.index)
        if known := [c for c in waiting if not variables(c) & unknown]:
            p.skip_unless(t.part, axis, all_of(known))
        waiting = [c for c in waiting if variables(c) & unknown]
    if by_row:
        p.unroll(t.part, t.mt, t.taps[-1])
