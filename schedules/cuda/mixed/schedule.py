"""16-bit activations times 4- or 8-bit weights, at the speed that memory delivers the weights.

wgmma takes only its left operand from registers, so the product is computed transposed: each
warpgroup decodes 64 columns of weights as wgmma's rows, and the activations are its columns.
Scales that change along the sum apply to each group's float32 products, so nothing is rounded.
"""

from tvm import tirx

from tilewright.dsl.cuda import operands, tma, wgmma
from tilewright.dsl.cuda.epilogue import Epilogue
from tilewright.dsl.cuda.grid import Grid
from tilewright.dsl.cuda.ir import WARPGROUP, Registers, let, loop, when
from tilewright.dsl.cuda.pipeline import Pipeline, WarpSpecialization, start
from tilewright.dsl.cuda.program import CudaProgram
from tilewright.dsl.cuda.reductions import scaled
from tilewright.dsl.cuda.tiles import TileOrigin, Tiling, add_across_cluster
from tilewright.dsl.expr import Expr
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.patterns.contraction import Contraction
from tilewright.runtime.config import Config
from tilewright.schedules.cuda.mixed.space import DEPTH, MixedSpace
from tilewright.schedules.cuda.mixed.weights import Weights
from tilewright.targets.cuda.hardware import SLAB

_STEPS_PER_BATCH = 4  # The next ones are decoded while these multiply.


def schedule(declaration: Declaration, space: MixedSpace, config: Config) -> CudaProgram:
    op, type, groups = Contraction.of(declaration), space.product.left, config.warpgroups
    atom = wgmma.Atom(type, type, config.rows)
    program = CudaProgram(declaration, space.machine, f"wgmma.{atom.name}")
    weights = Weights(program, op, type, space.group)
    src = operands.source(program, op, op.a, op.m, type, DEPTH)
    total = tirx.Var("total", "float32")
    last_scale = op.b.scale if weights.scale is None else None
    result = op.finish(scaled(total, op.a.scale, last_scale))
    sizes = op.batch.size, op.m.size, op.n.size
    tiling = Tiling(sizes, config.rows, groups * SLAB, space.steps, split=config.split, band=8)

    threads = WarpSpecialization.threads(
        groups, trades=groups > 1 and space.sums(config) * groups > 128
    )
    with program.grid(tiling.blocks, threads, cluster=config.split) as grid:
        stream = _Stream(grid, src, weights, config)
        epilogue = Epilogue(program, grid, op, result, total, SLAB, transposed=True)
        start(grid, stream.ring)
        roles = WarpSpecialization(grid, groups)
        with tiling.each(grid) as corner, roles.split():
            with roles.producer(cluster_syncs=2 * (config.split > 1)):
                stream.produce(corner, *tiling.span(grid))
            with roles.consumers():
                grid.await_inputs()
                sums, row, mine = stream.multiply(atom, roles.group, *tiling.span(grid)), 0, True
                if config.split > 1:
                    room = stream.ring.address
                    (sums,), row, mine = add_across_cluster(grid, [sums], groups * WARPGROUP, room)
                with when(mine):
                    epilogue.store(sums, corner.moved(row, roles.group * SLAB))
    return program


class _Stream:
    """A stage holds a tile of activations, then a record of weights for each warpgroup."""

    def __init__(self, grid: Grid, src: operands.Source, weights: Weights, config: Config) -> None:
        self.grid, self.src, self.weights, self.config = grid, src, weights, config
        self.tile_bytes = src.tile(0, config.rows).nbytes
        self.weight_bytes = config.warpgroups * weights.record_bytes
        self.ring = Pipeline(
            grid,
            config.stages,
            self.tile_bytes + self.weight_bytes,
            config.warpgroups,
            by_thread=True,
        )

    def record(self, stage: Expr, group: Expr) -> Expr:
        return self.ring[stage] + self.tile_bytes + group * self.weights.record_bytes

    def produce(self, at: TileOrigin, first: Expr, last: Expr) -> None:
        """Constant weights start to fill the ring while the grid before this one still runs."""
        grid, ring, weights, cursor = self.grid, self.ring, self.weights, self.ring.cursor()

        def load_weights(step: Expr) -> Expr:
            stage = ring.acquire(
                cursor, self.src.arriving(self.config.rows, at.row) + self.weight_bytes
            )
            for group in range(self.config.warpgroups):
                address = weights.address(grid, at.batch, at.column // SLAB + group, step)
                tma.copy(self.record(stage, group), address, weights.record_bytes, ring.full[stage])
            return stage

        def load_src(step: Expr, stage: Expr) -> None:
            tile = self.src.tile(ring[stage], self.config.rows)
            self.src.load(grid, tile, (at.batch, at.row, step * DEPTH), ring.full[stage])

        early = let(tirx.min(last, first + (ring.stages if weights.constant else 0)))
        with loop(first, early) as step:
            load_weights(step)
        grid.await_inputs()
        with loop(first, early) as step:
            load_src(step, step - first)
        with loop(early, last) as step:
            load_src(step, load_weights(step))

    def multiply(self, atom: wgmma.Atom, group: Expr, first: Expr, last: Expr) -> Registers:
        grid, ring, weights, cursor = self.grid, self.ring, self.weights, self.ring.cursor()
        sums, promotes = atom.sums(fill=0), weights.scale is not None
        partial = atom.sums() if promotes else sums
        steps = weights.group // 16
        per_batch = min(steps, _STEPS_PER_BATCH)
        with loop(first, last):
            stage = ring.take(cursor)
            src = self.src.operand(self.src.tile(ring[stage], self.config.rows))
            record = let(self.record(stage, group))
            codes = weights.read_codes(grid, record)
            groups = [weights.read_group(grid, record, g) for g in range(DEPTH // weights.group)]
            for g, (zeros, scales) in enumerate(groups):
                for begin in range(g * steps, (g + 1) * steps, per_batch):
                    batch = range(begin, begin + per_batch)
                    decoded = [Registers.of(weights.decode(codes, k, zeros)) for k in batch]
                    with wgmma.batch(*decoded):
                        for k, left in zip(batch, decoded, strict=True):
                            fresh = promotes and k == g * steps
                            atom.multiply(partial, list(left), src, k, fresh=fresh)
                wgmma.wait(0, partial)
                if g == len(groups) - 1:
                    ring.release(stage)
                for i in range(len(sums) if promotes else 0):
                    sums[i] += partial[i] * scales[i // 2 % 2]
        return sums
