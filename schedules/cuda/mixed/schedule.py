"""16-bit activations times 4- or 8-bit weights, at the speed that memory delivers the weights.

wgmma takes only its A from registers, so the product is computed transposed: each
warpgroup decodes 64 columns of weights as wgmma's rows, and the activations are its columns.
Scales that change along the sum apply to each group's float32 products, so nothing is rounded.
"""

from dataclasses import replace

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, cuda
from tilewright.schedules.cuda.mixed.space import K_TILE, MixedSpace
from tilewright.schedules.cuda.mixed.weights import Weights
from tilewright.targets.cuda.hardware import SLAB

_STEPS_PER_BATCH = 4  # The next ones are decoded while these multiply.


def plan(space: MixedSpace, loops: cuda.Loops, c: lang.Config) -> None:
    grouped = bool(space.product.sizes)
    op, type, groups = loops.contraction(grouped), space.product.a, c.warpgroups
    mma = loops.wgmma(type, type, c.rows)
    weights = Weights(loops, op, type, space.group)
    src = loops.operand(op, "a", type, K_TILE, copy=True)
    op = loops.hoist_scales(replace(op, b=replace(op.b, zero=None)))  # Decoding subtracts that.
    scheduler = cuda.GroupedTileScheduler if grouped else cuda.TileScheduler
    tiles = scheduler(op, c.rows, groups * SLAB, space.steps, split=c.split, band=8)

    trades = groups > 1 and space.sums(c) * groups > 128
    threads = cuda.WarpSpecialization.threads(groups, trades)
    with loops.launch(tiles.blocks, threads, cluster=c.split, early=True) as grid:
        stream = _Stream(grid, src, weights, c)
        epilogue = cuda.Epilogue(grid, op, SLAB, transposed=True)
        cuda.init_pipelines(grid, stream.pipeline)
        tiles.start(grid)
        roles = cuda.WarpSpecialization(grid, groups)
        with tiles.each(grid) as at:
            with roles.producer(cluster_syncs=2 * (c.split > 1)):
                stream.produce(at, *tiles.k_range(grid))
            with roles.consumers():
                grid.await_inputs()
                acc, row, stores = stream.multiply(mma, roles.group, *tiles.k_range(grid)), 0, None
                if c.split > 1:
                    threads, scratch = groups * cuda.WARPGROUP, stream.pipeline[0]
                    (acc,), row, stores = cuda.cluster_reduce(grid, [acc], threads, scratch)
                with cuda.when(stores):
                    epilogue.store(acc, at.moved(row, roles.group * SLAB))


class _Stream:
    """A stage holds a tile of activations, then a record of weights for each warpgroup."""

    def __init__(
        self, grid: cuda.Grid, src: cuda.Operand, weights: Weights, c: lang.Config
    ) -> None:
        self.grid, self.src, self.weights, self.c = grid, src, weights, c
        self.tile_bytes = src.tile(0, c.rows).nbytes
        self.weight_bytes = c.warpgroups * weights.record_bytes
        self.pipeline = cuda.Pipeline(
            grid,
            c.stages,
            self.tile_bytes + self.weight_bytes,
            c.warpgroups,
            by_thread=True,
        )

    def record(self, stage: Expr, group: Expr) -> Expr:
        return self.pipeline[stage] + self.tile_bytes + group * self.weights.record_bytes

    def produce(self, at: cuda.TileOrigin, first: Expr, last: Expr) -> None:
        """Constant weights start to fill the pipeline while the launch before still runs."""
        grid, pipeline, weights, state = (
            self.grid,
            self.pipeline,
            self.weights,
            self.pipeline.state(),
        )

        def load_weights(step: Expr) -> Expr:
            stage = pipeline.acquire(
                state, self.src.arriving(self.c.rows, at.row, at.end) + self.weight_bytes
            )
            for group in range(self.c.warpgroups):
                address = weights.address(grid, at.batch, at.column // SLAB + group, step)
                cuda.bulk_copy(
                    self.record(stage, group), address, weights.record_bytes, pipeline.full[stage]
                )
            return stage

        def load_src(step: Expr, stage: Expr) -> None:
            tile = self.src.tile(pipeline[stage], self.c.rows)
            origin = at.batch, at.row, step * K_TILE, at.end
            self.src.load(grid, tile, origin, pipeline.full[stage])

        early = cuda.bind(cuda.least(last, first + (pipeline.stages if weights.constant else 0)))
        with cuda.loop(first, early) as step:
            load_weights(step)
        grid.await_inputs()
        with cuda.loop(first, early) as step:
            load_src(step, step - first)
        with cuda.loop(early, last) as step:
            load_src(step, load_weights(step))

    def multiply(self, mma: cuda.Wgmma, group: Expr, first: Expr, last: Expr) -> cuda.Registers:
        grid, pipeline, weights, state = (
            self.grid,
            self.pipeline,
            self.weights,
            self.pipeline.state(),
        )
        acc, promotes = mma.accumulator(fill=0), weights.scale is not None
        partial = mma.accumulator() if promotes else acc
        steps = weights.group // 16
        per_batch = min(steps, _STEPS_PER_BATCH)
        with cuda.loop(first, last):
            stage = pipeline.wait(state)
            src = self.src.descriptor(self.src.tile(pipeline[stage], self.c.rows))
            record = cuda.bind(self.record(stage, group))
            words = weights.read_words(grid, record)
            groups = [weights.read_group(grid, record, g) for g in range(K_TILE // weights.group)]
            for g, (zeros, scales) in enumerate(groups):
                for begin in range(g * steps, (g + 1) * steps, per_batch):
                    batch = range(begin, begin + per_batch)
                    decoded = [
                        cuda.Registers.of(weights.decode(grid, words, k, zeros)) for k in batch
                    ]
                    with mma.group(*decoded):
                        for k, a in zip(batch, decoded, strict=True):
                            fresh = promotes and k == g * steps
                            mma.multiply(partial, list(a), src, k, fresh=fresh)
                mma.wait(0, partial)
                if g == len(groups) - 1:
                    pipeline.release(stage)
                for i in range(len(acc) if promotes else 0):
                    acc[i] += partial[i] * scales[i // 2 % 2]
        return acc
