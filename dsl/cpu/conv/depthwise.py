"""A depthwise convolution as register tiles: each lane has a group, and so a src, of its own.

There is one product for each tap, so nothing is gained by dot instructions or by a patch. Operands
are plain values, read in place; neighbouring taps of a tile's rows share their loads.
"""

from dataclasses import replace

from tilewright.dsl.contraction import Axes, Contraction, Factor
from tilewright.dsl.cpu.conv.frame import ImageFrame
from tilewright.dsl.cpu.gemm.tiles import Tiles
from tilewright.dsl.expr import Expr, guarded, variables


def across_groups(op: Contraction) -> Contraction:
    """The same sum with every channel of dst as a column, and zero points within the factors."""
    extents = {**op.batch.extents, **op.columns.extents}
    channels = {var: n for var, n in extents.items() if var in variables(op.at[1])}
    batch = {var: n for var, n in extents.items() if var not in channels}
    left, right = _centred(op.left), _centred(op.right)
    return replace(op, batch=Axes(batch), columns=Axes(channels), left=left, right=right)


def _centred(factor: Factor) -> Factor:
    if factor.zero is None:
        return factor
    return replace(factor, codes=factor.codes - factor.zero, zero=None, type=None)


class DepthwiseTiles(Tiles):
    """Its loads are not guarded: the schedule must skip every tap that is padding."""

    frame: ImageFrame

    def _src(self, copy: bool) -> Expr:
        left = replace(self.frame.left, factor=replace(self.frame.left.factor, inside=None))
        tile = [self.b, *self.lo, self.mo, self.no, self.ko, *self.line, self.mt, self.nt]
        axes = [*tile, *self.steps, self.r, self.v, self.lane]
        self.src = self.nest.stage("src", axes, guarded(self.lane.inside(), left.codes()))
        return self.src()
