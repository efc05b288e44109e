"""Direct convolution: the batch-reduce GEMM, summing over taps.

for each block of lines, pixels and columns, shared among threads:
    patch = the pixels that the block reads        (unless they are read in place)
    for each panel of columns:                     (or each tile first)
        for each line, and each tile of its pixels:
            for each tap that is not padding:
                for each step:  part += patch x wei
            result = epilogue(part)
"""

from tilewright.dsl.contraction import Contraction
from tilewright.dsl.cpu.conv.frame import ImageFrame
from tilewright.dsl.cpu.conv.steps import share_image, share_turned_image, skip_padding, stage_patch
from tilewright.dsl.cpu.conv.tiles import ImageTiles
from tilewright.dsl.cpu.conv.weights import ImageWeights
from tilewright.dsl.cpu.gemm import steps
from tilewright.dsl.cpu.gemm.tiles import Blocking
from tilewright.dsl.cpu.gemm.weights import PackedWeights
from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.cpu.stream.outputs import finishing
from tilewright.dsl.cpu.stream.sweep import Pace
from tilewright.dsl.declaration import Declaration
from tilewright.problems.places import PACKED, SHARED
from tilewright.spaces.cpu.conv import Conv
from tilewright.spaces.cpu.dots import DOTS
from tilewright.spaces.cpu.gemm import Gemm
from tilewright.spaces.cpu.winograd import Winograd
from tilewright.spaces.space import Config


def schedule(declaration: Declaration, space: Conv, c: Config) -> CpuProgram:
    memory, op = Memory(declaration.problem), Contraction.of(declaration)
    frame = ImageFrame(op, memory, DOTS[c.dot], space.lanes(c), space.image.merged)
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


def packed_weights(frame: ImageFrame, space: Conv, c: Config) -> ImageWeights:
    base = SHARED if space.variable_weights else PACKED
    return ImageWeights(frame, c.vectors * frame.lanes, 1, base)


def assembled(space: Gemm | Winograd, c: Config, packed: PackedWeights, plan: Plan) -> CpuProgram:
    """Weights that vary are packed by each call."""
    memory, target = plan.nest.memory, space.machine.target
    packing = packed.phases(space.pack_threads)
    run = [plan, *finishing(memory, Pace(c.threads, target.lanes))]
    phases = ([*packing, *run], []) if space.variable_weights else (run, packing)
    return CpuProgram(target, memory, packed.frame.dot.name, *phases)
