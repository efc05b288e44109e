"""Winograd's convolution: both transforms and the matmuls between them, a task at a time in L2.

for each block of tiles and columns, shared among threads:
    for each tile:  transform its pixels into points
    for each point, panel of columns and register tile:
        for each step:  part += src x wei
    for each tile:  transform its sums back;  result = epilogue(them)
"""

from tilewright.dsl.cpu.conv.winograd import WinogradTiles, point_products
from tilewright.dsl.cpu.gemm import steps
from tilewright.dsl.cpu.gemm.frame import IterationSpace
from tilewright.dsl.cpu.gemm.tiles import Blocking
from tilewright.dsl.cpu.gemm.weights import PackedWeights
from tilewright.dsl.cpu.memory import LINE, Memory
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.cpu.stages import Stage
from tilewright.dsl.expr.declaration import Declaration
from tilewright.kernels import winograd
from tilewright.problems.places import PACKED, SHARED
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.conv.schedule import assembled
from tilewright.schedules.cpu.winograd.space import WinogradSpace
from tilewright.targets.instructions import MMAS
from tilewright.targets.sizes import round_up


def schedule(direct: Declaration, space: WinogradSpace, c: Config) -> CpuProgram:
    declaration, lanes = winograd.declare(direct, space.conv, c.tile), space.machine.target.lanes
    frame = IterationSpace(point_products(declaration), Memory(space.conv), MMAS["fma"], lanes)
    base = SHARED if space.variable_weights else PACKED
    packed = PackedWeights(frame, c.vectors * lanes, 1, base)
    depth = round_up(frame.k.bound, c.unroll)
    sizes = Blocking(c.rows, packed.width, c.unroll, c.m_block, c.n_block, depth)
    t = WinogradTiles(declaration, frame, sizes, packed)

    p = Plan(t.nest)
    _transform_sums(p, t)
    _multiply_points(p, t)
    _transform_src(p, t)
    p.parallelize(t.result, [t.mo, t.no], c.threads)
    steps.prefetch_weights(p, t, c.prefetch, next_panel=bool(c.lookahead))
    steps.multiply_in_registers(p, t)
    return assembled(space, c, packed, p)


def _transform_sums(p: Plan, t: WinogradTiles) -> None:
    half, sums = t.after
    for stage in (sums, half):
        p.compute_at(stage, t.result, t.v)
        _unroll_square(p, t, stage)
    p.keep_in_registers(half)
    p.vectorize(t.result, t.lane, t.frame.lanes)


def _multiply_points(p: Plan, t: WinogradTiles) -> None:
    p.compute_at(t.total, t.result, t.no)
    p.reorder(t.total, t.nt, t.mt)
    p.compute_at(t.part, t.total, t.g)
    steps.load_operands(p, t)
    p.storage_align(t.total, t.b, LINE // 4)
    p.unroll(t.total, t.r, t.v)
    p.vectorize(t.total, t.lane, t.frame.lanes)


def _transform_src(p: Plan, t: WinogradTiles) -> None:
    pixels, half, points = t.before
    _, y, x, *_, lane = points.axes
    p.compute_at(points, t.result, t.no)
    p.reorder(points, t.mt, t.r, t.kv, y, x)
    p.compute_at(half, points, t.kv)
    p.compute_at(pixels, half, half.axes[-3])
    p.keep_in_registers(pixels, half)
    p.storage_align(points, x, LINE // 4)
    p.unroll(points, y, x)
    p.vectorize(points, lane, t.frame.lanes)
    for stage in (pixels, half):
        _unroll_square(p, t, stage)


def _unroll_square(p: Plan, t: WinogradTiles, stage: Stage) -> None:
    *_, y, x, lane = stage.axes
    p.unroll(stage, y, x)
    p.vectorize(stage, lane, t.frame.lanes)
