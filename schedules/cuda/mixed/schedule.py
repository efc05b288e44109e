"""16-bit activations times 4- or 8-bit weights, at the speed that memory delivers the weights.

wgmma takes only its A from registers, so the product is computed transposed: each
warpgroup decodes 64 columns of weights as wgmma's rows, and the activations are its columns.
Scales that change along the sum apply to each group's float32 products, so nothing is rounded.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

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
    across, persistent = space.across(c), space.is_persistent(c)
    tiles = scheduler(op, c.rows, groups * SLAB, space.steps, 1, across, c.split, band=8)

    def consume(at: cuda.TileOrigin, state: cuda.PipelineState | None) -> None:
        acc, row, stores = multiply(mma, state, roles.group, *tiles.k_range(grid)), 0, None
        if c.split > 1:
            threads, scratch = groups * cuda.WARPGROUP, stream.pipeline[0]
            (acc,), row, stores = cuda.cluster_reduce(grid, [acc], threads, scratch)
        with cuda.when(stores):
            epilogue.store(acc, at.moved(row, roles.group * SLAB))

    trades = groups > 1 and space.sums(c) * groups > 128
    threads = cuda.WarpSpecialization.threads(groups, trades)
    with loops.launch(
        tiles.blocks, threads, cluster=tiles.cluster, persistent=persistent, early=True
    ) as grid:
        stream = _Stream(grid, src, weights, c, tiles)
        multiply = stream.multiply_ahead if space.decodes_ahead(c) else stream.multiply
        epilogue = cuda.Epilogue(grid, op, c.rows, 4 * groups, space.buffers(c), transposed=True)
        cuda.init_pipelines(grid, stream.pipeline)
        tiles.start(grid)
        roles = cuda.WarpSpecialization(grid, groups)
        with nullcontext() if persistent else tiles.each(grid) as only:
            own = partial(tiles.each, grid) if only is None else partial(nullcontext, only)
            with roles.producer(cluster_syncs=2 if c.split > 1 else int(across > 1)):
                state = stream.pipeline.state() if persistent else None
                if persistent:
                    grid.await_inputs()
                with own() as at:
                    stream.produce(at, state, *tiles.k_range(grid))
            with roles.consumers():
                grid.await_inputs()
                state = stream.pipeline.state() if persistent else None
                with own() as at:
                    consume(at, state)
                epilogue.drain()
                stream.pipeline.drain()


class _Stream:
    """A stage holds a tile of activations, then a record of weights for each warpgroup."""

    def __init__(
        self,
        grid: cuda.Grid,
        src: cuda.Operand,
        weights: Weights,
        c: lang.Config,
        tiles: cuda.TileScheduler,
    ) -> None:
        self.grid, self.src, self.weights, self.c = grid, src, weights, c
        self.tile_bytes = src.tile(0, c.rows).nbytes
        self.weight_bytes = c.warpgroups * weights.record_bytes
        size, blocks = self.tile_bytes + self.weight_bytes, tiles.across
        self.pipeline = cuda.Pipeline(grid, c.stages, size, c.warpgroups, blocks, by_thread=True)
        self.multicast, _ = tiles.multicasts(grid)

    def record(self, stage: Expr, group: Expr) -> Expr:
        return self.pipeline[stage] + self.tile_bytes + group * self.weights.record_bytes

    def produce(
        self, at: cuda.TileOrigin, state: cuda.PipelineState | None, first: Expr, last: Expr
    ) -> None:
        """A persistent block has a `state` from its last tile. In any other, constant weights
        start to fill the pipeline while the launch before still runs."""
        grid, pipeline, weights = self.grid, self.pipeline, self.weights
        early, position = state is None, state or pipeline.state()

        def load_weights(step: Expr) -> Expr:
            stage = pipeline.acquire(
                position, self.src.arriving(self.c.rows, at.row, at.end) + self.weight_bytes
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
            self.src.load(grid, tile, origin, pipeline.full[stage], self.multicast)

        if early:
            ahead = cuda.bind(cuda.least(last, first + pipeline.stages * weights.constant))
            with cuda.loop(first, ahead) as step:
                load_weights(step)
            grid.await_inputs()
            with cuda.loop(first, ahead) as step:
                load_src(step, step - first)
        with cuda.loop(ahead if early else first, last) as step:
            load_src(step, load_weights(step))

    def multiply(
        self,
        mma: cuda.Wgmma,
        state: cuda.PipelineState | None,
        group: Expr,
        first: Expr,
        last: Expr,
    ) -> cuda.Registers:
        grid, pipeline, weights = self.grid, self.pipeline, self.weights
        state = state or pipeline.state()
        acc, promotes = mma.accumulator(fill=0), weights.scale is not None
        products = mma.accumulator() if promotes else acc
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
                            mma.multiply(products, list(a), src, k, fresh=fresh)
                mma.wait(0, products)
                if g == len(groups) - 1:
                    pipeline.release(stage)
                for i in range(len(acc) if promotes else 0):
                    acc[i] += products[i] * scales[i // 2 % 2]
        return acc

    def multiply_ahead(
        self,
        mma: cuda.Wgmma,
        state: cuda.PipelineState | None,
        group: Expr,
        first: Expr,
        last: Expr,
    ) -> cuda.Registers:
        """For one group of scales a step. Only its promotion keeps the tensor cores waiting."""
        grid, pipeline, weights = self.grid, self.pipeline, self.weights
        position, stage = state or pipeline.state(), cuda.Registers(1, "int32")
        acc, promotes = mma.accumulator(fill=0), weights.scale is not None
        products = mma.accumulator() if promotes else acc
        early, late = range(_STEPS_PER_BATCH), range(_STEPS_PER_BATCH, K_TILE // 16)

        def fetch() -> list[list[Expr]]:
            """The next stage's words, zero points and scales, and then its early operands."""
            stage[0] = pipeline.wait(position)
            record = cuda.bind(self.record(stage[0], group))
            words, (zeros, scales) = (
                weights.read_words(grid, record),
                weights.read_group(grid, record, 0),
            )
            return [words, zeros, scales, *(weights.decode(grid, words, k, zeros) for k in early)]

        def issue(steps: range, operands: Sequence[cuda.Registers]) -> None:
            with mma.group(*operands):
                for k, a in zip(steps, operands, strict=True):
                    mma.multiply(products, list(a), src, k, fresh=promotes and k == 0)

        held = [cuda.Registers.of(each or [cuda.word(0)]) for each in fetch()]
        words, zeros, scales, *decoded = held
        with cuda.loop(first, last) as step:
            own, factors = cuda.bind(stage[0]), [cuda.bind(scale) for scale in scales]
            src = self.src.descriptor(self.src.tile(pipeline[own], self.c.rows))
            issue(early, decoded)
            issue(
                late, [cuda.Registers.of(weights.decode(grid, [*words], k, [*zeros])) for k in late]
            )
            mma.wait(1, *decoded)
            with cuda.when(step + 1 < last):
                for registers, values in zip(held, fetch(), strict=True):
                    for i, value in enumerate(values):
                        registers[i] = value
            mma.wait(0, products)
            pipeline.release(own)
            for i in range(len(acc) if promotes else 0):
                acc[i] += products[i] * factors[i // 2 % 2]
        return acc
