"""Contractions on Hopper's tensor cores.

One thread streams tiles of both factors into a ring by TMA; warpgroups multiply them with wgmma
and run the epilogue while the ring fills for their next tile. They either cooperate on a tile, or
play ping-pong with one each, so that one's epilogue hides behind the other's products. The blocks
of a cluster share their loads, or else split the sum.
"""

from contextlib import nullcontext

from tvm import tirx

from tilewright.dsl.cuda import operands, ptx, wgmma
from tilewright.dsl.cuda.epilogue import Epilogue
from tilewright.dsl.cuda.grid import Grid
from tilewright.dsl.cuda.ir import WARPGROUP, Registers, let, loop, when
from tilewright.dsl.cuda.pipeline import (
    OrderedBarrier,
    Pipeline,
    PipelineState,
    WarpSpecialization,
    start,
)
from tilewright.dsl.cuda.program import CudaProgram
from tilewright.dsl.cuda.reductions import scaled
from tilewright.dsl.cuda.tiles import TileOrigin, Tiling, add_across_cluster
from tilewright.dsl.cuda.tma import Tile
from tilewright.dsl.cuda.windows import windowed
from tilewright.dsl.expr import Expr, substitute
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.patterns.contraction import Contraction
from tilewright.runtime.config import Config
from tilewright.schedules.cuda.gemm.space import CudaGemmSpace
from tilewright.targets.cuda.hardware import LINE, SLAB


def schedule(declaration: Declaration, space: CudaGemmSpace, config: Config) -> CudaProgram:
    atom = wgmma.Atom(space.product.left, space.product.right, config.columns)
    program = CudaProgram(declaration, space.machine, f"wgmma.{atom.name}")
    plan = _Plan(program, Contraction.of(declaration), atom, space, config)
    tiling = plan.tiling
    threads = WarpSpecialization.threads(plan.consumers, space.trades_registers(config))
    persistent = config.split == 1
    with program.grid(
        tiling.blocks, threads, cluster=tiling.cluster, persistent=persistent
    ) as grid:
        plan.allocate(grid)
        roles = WarpSpecialization(grid, plan.consumers)
        with roles.split():
            with roles.producer(cluster_syncs=2 if config.split > 1 else int(tiling.cluster > 1)):
                plan.produce(grid)
            with roles.consumers():
                plan.consume(grid, roles.group)
    return program


class _Plan:
    def __init__(
        self,
        program: CudaProgram,
        op: Contraction,
        atom: wgmma.Atom,
        space: CudaGemmSpace,
        config: Config,
    ) -> None:
        self.program, self.op, self.atom, self.space, self.config = program, op, atom, space, config
        self.consumers, self.slabs = space.consumers(config), space.slabs(config)
        self.pingpong = config.team == "pingpong"
        self.depth = depth = LINE * 8 // atom.left.bits
        if space.product.windowed:
            self.left, self.right = windowed(program, op, atom.right, depth)
        else:
            self.left = operands.source(program, op, op.a, op.m, atom.left, depth)
            self.right = operands.source(program, op, op.b, op.n, atom.right, depth)
        self.tiling = Tiling(
            (op.batch.size, op.m.size, op.n.size),
            *(config.rows, config.columns, self.left.steps),
            *(config.down, config.across, config.split, config.band),
        )
        # Scales that change along the sum apply to each step's products; others, to the total.
        scales = op.a.scale, op.b.scale
        self.step_scales = [scale for scale in scales if op.run_of(scale)]
        self.total = tirx.Var("total", "float32" if space.promotes else atom.sum_type)
        total = operands.without_zero_points(program, op, self.total)
        self.result = op.finish(scaled(total, *(s for s in scales if not op.run_of(s))))

    def tiles(self, address: Expr) -> tuple[Tile, Tile]:
        left = self.left.tile(address, self.config.rows)
        return left, self.right.tile(address + left.nbytes, self.config.columns)

    def allocate(self, grid: Grid) -> None:
        config, readers = self.config, 1 if self.pingpong else self.consumers
        stage_bytes = sum(tile.nbytes for tile in self.tiles(0))
        self.ring = Pipeline(grid, config.stages, stage_bytes, readers, config.down * config.across)
        self.epilogue = Epilogue(
            *(self.program, grid, self.op, self.result, self.total),
            self.space.stored_columns(config),
            warps=4 * self.consumers,
            buffers=self.space.buffers(config),
        )
        self.turns = OrderedBarrier(grid, self.consumers) if self.pingpong else None
        start(grid, self.ring)

    def produce(self, grid: Grid) -> None:
        ring, cursor = self.ring, self.ring.cursor()
        left_share, right_share = self.tiling.shares(grid)
        grid.await_inputs()
        with self.tiling.each(grid) as at, loop(*self.tiling.span(grid)) as step:
            size = self.left.arriving(self.config.rows, at.row)
            stage = ring.acquire(cursor, size + self.right.arriving(self.config.columns, at.column))
            (left, right), k = self.tiles(ring[stage]), step * self.depth
            self.left.load(grid, left, (at.batch, at.row, k), ring.full[stage], left_share)
            self.right.load(grid, right, (at.batch, at.column, k), ring.full[stage], right_share)

    def consume(self, grid: Grid, group: Expr) -> None:
        tiling, cursor = self.tiling, self.ring.cursor()
        first_row = 0 if self.pingpong else let(group * self.slabs * SLAB)
        grid.await_inputs()
        if self.pingpong:
            cursor.skip(group * tiling.steps)
        with tiling.each(grid, *((group, self.consumers) if self.pingpong else ())) as corner:
            corner, mine = corner.moved(rows=first_row), True
            multiply = self.multiply_and_promote if self.space.promotes else self.multiply
            sums = multiply(grid, cursor, group, first_row, corner)
            if self.pingpong:
                cursor.skip(tiling.steps)
            if tiling.split > 1:
                threads = self.consumers * WARPGROUP
                sums, column, mine = add_across_cluster(grid, sums, threads, self.ring.address)
                corner = corner.moved(columns=column)
            with when(mine):
                for slab, each in enumerate(sums):
                    self.epilogue.store(each, corner.moved(rows=slab * SLAB))
        self.epilogue.drain()
        if tiling.down * tiling.across > 1:  # Others may still be releasing this block's stages.
            ptx.sync_cluster(relaxed=True)

    def multiply(
        self, grid: Grid, cursor: PipelineState, group: Expr, first_row: Expr, corner: TileOrigin
    ) -> list[Registers]:
        """Keep one step's instructions in flight while the next are issued."""
        sums = [self.atom.sums(fill=0) for _ in range(self.slabs)]
        first, last = self.tiling.span(grid)
        previous = Registers(1, "int32", 0)
        with self.turns.turn(group) if self.turns else nullcontext(), loop(first, last) as step:
            stage, left, right = self.take(cursor, first_row)
            with wgmma.batch(*sums):
                for k in range(LINE // wgmma.DEPTH_BYTES):
                    for slab, each in enumerate(sums):
                        self.atom.multiply(each, left, right, k, slab * SLAB)
            wgmma.wait(1)
            with when(step > first):
                self.ring.release(previous[0])
            previous[0] = stage
        wgmma.wait(0, *sums)
        self.ring.release(previous[0])
        return sums

    def multiply_and_promote(
        self, grid: Grid, cursor: PipelineState, group: Expr, first_row: Expr, corner: TileOrigin
    ) -> list[Registers]:
        """Add each step's products to the sums in float32, while other warpgroups multiply."""
        sums = [Registers(self.atom.columns // 2, fill=0) for _ in range(self.slabs)]
        product, partial = tirx.Var("product", self.atom.sum_type), self.atom.sums()
        with loop(*self.tiling.span(grid)) as step:
            stage, left, right = self.take(cursor, first_row)
            term = scaled(product, *self.step_scales)
            term = substitute(term, self.op.k.at(step * self.depth))
            for slab, each in enumerate(sums):
                with wgmma.batch():
                    for k in range(LINE // wgmma.DEPTH_BYTES):
                        self.atom.multiply(partial, left, right, k, slab * SLAB, fresh=k == 0)
                wgmma.wait(0, partial)
                if slab == self.slabs - 1:
                    self.ring.release(stage)
                at = corner.moved(rows=slab * SLAB)
                for i, value in enumerate(
                    self.epilogue.fragments.values(term, product, partial, at)
                ):
                    each[i] += value
        return sums

    def take(
        self, cursor: PipelineState, first_row: Expr
    ) -> tuple[Expr, wgmma.Descriptor, wgmma.Descriptor]:
        stage = self.ring.take(cursor)
        left, right = self.tiles(self.ring[stage])
        return stage, self.left.operand(left, first_row), self.right.operand(right)
