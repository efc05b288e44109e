"""Batch-reduce GEMM: keep a tile of sums in registers while a panel of weights streams by.

for each block of rows and columns, shared among threads:
    for each block of the depth:
        for each panel of columns:                 (or each tile of rows first)
            for each tile of rows:
                for each step:  part += src x wei
                total += part
                result = epilogue(total)           (after the last block, if there are several)
"""

from collections.abc import Sequence

from tilewright.dsl.cpu.gemm import steps
from tilewright.dsl.cpu.gemm.frame import IterationSpace
from tilewright.dsl.cpu.gemm.tiles import Blocking, Tiles
from tilewright.dsl.cpu.gemm.weights import PackedWeights
from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.cpu.stream.outputs import finishing
from tilewright.dsl.cpu.stream.sweep import VectorConfig
from tilewright.dsl.expr import Var
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.patterns.contraction import Contraction
from tilewright.problems.places import PACKED, SHARED
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.gemm.space import GemmSpace
from tilewright.targets.instructions import MMAS


def schedule(declaration: Declaration, space: GemmSpace, c: Config) -> CpuProgram:
    memory, op, rows = Memory(declaration.problem), Contraction.of(declaration), None
    if space.shape.runtime_rows:
        op, rows = op.along(op.at[-2]), memory.runtime_rows()
    return program(op, memory, space, c, rows)


def program(
    op: Contraction,
    memory: Memory,
    space: GemmSpace,
    c: Config,
    rows: Var | None = None,
    then: Sequence[Plan] = (),
) -> CpuProgram:
    taps = len(op.k.extents) - 1 if space.shape.taps > 1 else 0
    frame = IterationSpace(op, memory, MMAS[c.dot], space.lanes(c), taps, rows)
    width = c.vectors * frame.lanes
    packed, before, each_call = None, [], []
    if not space.variable_weights:
        packed = PackedWeights(frame, width, space.compression(c), PACKED)
        before = packed.phases(space.pack_threads)
    elif c.wei == "packed":
        packed = PackedWeights(frame, width, 1, SHARED)
        each_call = packed.phases(c.threads)
    sizes = Blocking(c.rows, width, c.unroll, c.m_block, c.n_block, c.k_block)
    tiles = Tiles(frame, sizes, packed, c.src == "copy", c.wei == "panel", space.transposes(c))
    phases = [
        *each_call,
        plan(tiles, c),
        *then,
        *finishing(memory, VectorConfig(c.threads, frame.lanes)),
    ]
    return CpuProgram(space.machine.target, memory, c.dot, phases, before)


def plan(t: Tiles, c: Config) -> Plan:
    p = Plan(t.nest)
    outer, inner = (t.nt, t.mt) if c.order == "columns" else (t.mt, t.nt)
    block = t.ko if t.ko.extent > 1 else t.no
    steps.fuse_epilogue(p, t, outer, inner)
    steps.load_operands(p, t)
    steps.stage_src(p, t, at=t.mt if outer is t.mt else block)
    steps.stage_wei(p, t, at=t.nt if outer is t.nt else block)
    p.parallelize(t.result, [t.b, t.mo, t.no], c.threads)
    steps.prefetch_weights(p, t, c.prefetch, next_panel=bool(c.lookahead))
    if c.lookahead:
        steps.prefetch_next_block(p, t)
    steps.prefetch_result(p, t, c.fetch_dst)
    steps.multiply_in_registers(p, t, c.passing)
    return p
