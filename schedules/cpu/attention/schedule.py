"""Attention: two batch-reduce GEMMs around an online softmax, a strip of queries at a time.

for each block of rows, shared among threads:
    for each block of keys that it can see:
        pack the keys and values                       (unless a single strip reads them)
        for each strip of rows:
            logits = queries x keys
            powers = exp(logits - peaks)
            sums   = sums * losses + powers x values
    result = sums / totals
"""

from tilewright.dsl.cpu.gemm import steps
from tilewright.dsl.cpu.gemm.frame import IterationSpace
from tilewright.dsl.cpu.gemm.tiles import Blocking, Tiles
from tilewright.dsl.cpu.gemm.weights import PackedWeights, lies_along
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.cpu.regions import Loop
from tilewright.dsl.cpu.stream.outputs import finishing
from tilewright.dsl.cpu.stream.sweep import VectorConfig
from tilewright.dsl.expr.declaration import Declaration
from tilewright.problems.places import PER_THREAD
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.attention.online import Blocks, Online
from tilewright.schedules.cpu.attention.space import AttentionSpace
from tilewright.targets.instructions import MMAS
from tilewright.targets.sizes import round_up


def schedule(declaration: Declaration, space: AttentionSpace, c: Config) -> CpuProgram:
    target = space.machine.target
    a = Online(
        declaration, MMAS[c.dot], target.lanes, Blocks(c.rows, c.m_block, c.k_block, c.splits)
    )
    pack_keys, scores = product(a.scores(), c, c.key_vectors)
    pack_values, weighted = product(a.weighted(), c, c.value_vectors)
    span = a.span_of((a.strip + 1) * c.rows - 1)
    strips = Loop(a.strip, a.strips(), [scores, a.softmax(), weighted], span, where=a.span > 0)
    blocks = Loop(a.block, a.blocks(), [*pack_keys, *pack_values, strips], a.span_of(c.m_block - 1))
    if c.splits == 1:
        phases = [Loop(a.task, a.tasks, [a.start(), blocks, a.finish(a.task)], threads=c.threads)]
    else:
        phases = [
            Loop(a.task, a.tasks, [a.start(), blocks], threads=c.threads),
            Loop(a.task, a.tasks // c.splits, [a.finish(a.task)]),
        ]
    padding = finishing(a.memory, VectorConfig(c.threads, target.lanes))
    return CpuProgram(target, a.memory, c.dot, [*phases, *padding])


def product(frame: IterationSpace, c: Config, vectors: int) -> tuple[list[Plan], Plan]:
    """What packs a block's right operand, if it is packed, and what multiplies a strip by it."""
    dot, width = frame.mma, vectors * frame.lanes
    packed = (
        PackedWeights(frame, width, 1, PER_THREAD) if c.m_block > c.rows or dot.uses_tiles else None
    )
    transpose = packed is None and lies_along(frame.b, frame.k)
    unroll = frame.lanes if transpose else max(2, dot.k_groups)
    columns, depth = (
        round_up(frame.n.bound, width),
        round_up(frame.k.bound, unroll * dot.k_pack),
    )
    copy = dot.uses_tiles or frame.k.bound % dot.k_pack != 0
    t = Tiles(
        frame,
        Blocking(c.rows, width, unroll, c.rows, columns, depth),
        packed,
        copy,
        False,
        transpose,
    )
    p = Plan(t.nest)
    steps.fuse_epilogue(p, t, t.mt, t.nt)
    steps.load_operands(p, t)
    steps.stage_src(p, t, at=t.mt)
    steps.stage_wei(p, t, at=t.nt)
    if packed is None:
        steps.prefetch_in_place(p, t, c.prefetch)
    steps.multiply_in_registers(p, t)
    return packed.phases(threads=1) if packed else [], p
