"""Direct convolution: the batch-reduce GEMM, summing over taps, on a patch of src.

for each block of lines, pixels and columns, shared among threads:
    patch = the pixels that the block reads
    for each panel of columns:                     (or each tile first)
        for each line, and each tile of its pixels:
            for each tap that is not padding:
                for each step:  part += patch x wei
            result = epilogue(part)
"""

from tilewright.deploy.image import PACKED
from tilewright.dsl.contraction import Contraction
from tilewright.dsl.cpu.conv.frame import ImageFrame
from tilewright.dsl.cpu.conv.steps import skip_padding, stage_patch
from tilewright.dsl.cpu.conv.tiles import ImageTiles
from tilewright.dsl.cpu.conv.weights import ImageWeights
from tilewright.dsl.cpu.gemm import steps
from tilewright.dsl.cpu.gemm.tiles import Blocking
from tilewright.dsl.cpu.memory import SHARED, Memory
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.declaration import Declaration
from tilewright.spaces.cpu.conv import Conv
from tilewright.spaces.cpu.dots import DOTS
from tilewright.spaces.space import Config


def schedule(declaration: Declaration, space: Conv, c: Config) -> CpuProgram:
    memory, op = Memory(declaration.problem), Contraction.of(declaration)
    frame = ImageFrame(op, memory, DOTS[c.dot], space.lanes(c), space.image.merged)
    width = c.vectors * frame.lanes
    packed = ImageWeights(frame, width, 1, SHARED if space.variable_weights else PACKED)
    packing = packed.phases(space.pack_threads)
    sizes = Blocking(c.rows, width, c.unroll, c.m_block, c.n_block, c.k_block)
    run = [plan(ImageTiles(frame, sizes, c.line_block, packed), c)]
    phases = ([*packing, *run], []) if space.variable_weights else (run, packing)
    return CpuProgram(space.machine.target, memory, c.dot, *phases)


def plan(t: ImageTiles, c: Config) -> Plan:
    p = Plan(t.nest)
    tasks, tiles = [*t.lo, t.mo, t.b, t.no], [*t.line, t.mt]
    p.reorder(t.result, *tasks)
    steps.fuse_epilogue(p, t, *([t.nt, *tiles] if c.order == "columns" else [*tiles, t.nt]))
    steps.load_operands(p, t)
    stage_patch(p, t)
    p.parallelize(t.result, tasks, c.threads)
    skip_padding(p, t, by_row=c.skip == "pixels")
    steps.prefetch_weights(p, t, c.prefetch, next_panel=bool(c.lookahead))
    steps.multiply_in_registers(p, t)
    return p
