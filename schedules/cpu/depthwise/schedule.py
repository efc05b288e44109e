"""Depthwise convolution: a tile of neighbouring pixels by vectors of channels, read in place.

for each block of lines and channels, shared among threads:
    for each line, each tile of its pixels, and each panel of channels:
        for each tap that is not padding:  part += src * wei
        result = epilogue(part)
"""

from tilewright.dsl.cpu.conv.depthwise import DepthwiseTiles, across_groups
from tilewright.dsl.cpu.conv.frame import ImageSpace
from tilewright.dsl.cpu.gemm.tiles import Blocking
from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.patterns.contraction import Contraction
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.conv.schedule import assembled, packed_weights
from tilewright.schedules.cpu.conv.steps import (
    load_by_lanes,
    multiply_by_lanes,
    share_image,
    skip_padding,
)
from tilewright.schedules.cpu.depthwise.space import DepthwiseSpace
from tilewright.targets.instructions import MMAS


def schedule(declaration: Declaration, space: DepthwiseSpace, c: Config) -> CpuProgram:
    return program(Contraction.of(declaration), Memory(declaration.problem), space, c)


def program(op: Contraction, memory: Memory, space: DepthwiseSpace, c: Config) -> CpuProgram:
    dot = MMAS[c.dot]
    frame = ImageSpace(across_groups(op, dot), memory, dot, space.lanes(c), merged=False)
    packed = packed_weights(frame, space, c)
    sizes = Blocking(c.rows, packed.width, 1, c.m_block, c.n_block, c.k_block)
    lines = frame.lines.split(lo=c.line_block, line=1)
    t = DepthwiseTiles(frame, sizes, packed, False, False, False, lines)

    p = Plan(t.nest)
    share_image(p, t, c.order, c.threads)
    load_by_lanes(p, t)
    skip_padding(p, t, frame, by_row=True)
    multiply_by_lanes(p, t)
    return assembled(space, c, packed, p)
