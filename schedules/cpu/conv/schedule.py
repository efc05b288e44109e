"""Direct convolution: the batch-reduce GEMM, summing over taps.

for each block of lines, pixels and columns, shared among threads:
    patch = the pixels that the block reads        (unless they are read in place)
    for each panel of columns:                     (or each tile first)
        for each line, and each tile of its pixels:
            for each tap that is not padding:
                for each step:  part += patch x wei
            result = epilogue(part)
"""

from tilewright.dsl.cpu.conv.frame import ImageSpace
from tilewright.dsl.cpu.conv.tiles import ImageTiles
from tilewright.dsl.cpu.conv.weights import ImageWeights
from tilewright.dsl.cpu.gemm import steps
from tilewright.dsl.cpu.gemm.tiles import Blocking
from tilewright.dsl.cpu.gemm.weights import PackedWeights
from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.cpu.stream.outputs import finishing
from tilewright.dsl.cpu.stream.sweep import VectorConfig
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.patterns.contraction import Contraction
from tilewright.problems.places import PACKED, SHARED
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.conv.space import ConvSpace
from tilewright.schedules.cpu.conv.steps import (
    share_image,
    share_turned_image,
    skip_padding,
    stage_patch,
)
from tilewright.schedules.cpu.gemm.space import GemmSpace
from tilewright.schedules.cpu.winograd.space import WinogradSpace
from tilewright.targets.instructions import MMAS


def schedule(declaration: Declaration, space: ConvSpace, c: Config) -> CpuProgram:
    memory, op = Memory(declaration.problem), Contraction.of(declaration)
    frame = ImageSpace(op, memory, MMAS[c.dot], space.lanes(c), space.image.merged)
    packed = packed_weights(frame, space, c)
    sizes = Blocking(c.rows, packed.width, c.unroll, c.m_block, c.n_block, c.k_block)
    t = ImageTiles(frame, sizes, c.line_block, packed, c.src == "patch", space.turns(c))

    p = Plan(t.nest)
    if t.output:
        share_turned_image(p, t, t.output, c.threads)
    else:
        share_image(p, t, c.order, c.threads)
    steps.load_operands(p, t)
    stage_patch(p, t)
    skip_padding(p, t, frame, by_row=c.skip == "pixels")
    steps.prefetch_weights(p, t, c.prefetch, next_panel=bool(c.lookahead))
    steps.prefetch_result(p, t, c.fetch_dst)
    steps.multiply_in_registers(p, t, c.passing)
    return assembled(space, c, packed, p)


def packed_weights(frame: ImageSpace, space: ConvSpace, c: Config) -> ImageWeights:
    base = SHARED if space.variable_weights else PACKED
    return ImageWeights(frame, c.vectors * frame.lanes, 1, base)


def assembled(
    space: GemmSpace | WinogradSpace, c: Config, packed: PackedWeights, plan: Plan
) -> CpuProgram:
    """Weights that vary are packed by each call."""
    memory, target = plan.nest.memory, space.machine.target
    packing = packed.phases(space.pack_threads)
    run = [plan, *finishing(memory, VectorConfig(c.threads, target.lanes))]
    phases = ([*packing, *run], []) if space.variable_weights else (run, packing)
    return CpuProgram(target, memory, packed.frame.mma.name, *phases)
