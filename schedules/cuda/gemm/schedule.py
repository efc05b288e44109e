"""Contractions on Hopper's tensor cores.

producer, for each tile and each step along K:   TMA loads A and B into the next free stage
consumers, for each tile:
    for each step along K:                       acc += a x b by wgmma; release the stage
    dst = epilogue(acc)                          (while the pipeline fills for the next tile)

Consumers either cooperate on a tile, or play ping-pong with one each, so that one's epilogue hides
behind the other's products. The blocks of a cluster share their loads, or else split K.
A wider split than a cluster holds stores partial sums, which a second launch adds up.
With stream-K, a block may have only some of a tile's steps, and hands its sums on to another.
Under a gate post-op, half of a tile of B has the gate's weights for the same columns.
A grouped matmul differs only in its tile scheduler, which reads the groups' ends on the device.
"""

from contextlib import nullcontext

from tilewright.dsl import lang
from tilewright.dsl.lang import cuda
from tilewright.problems.sizes import larger
from tilewright.schedules.cuda.gemm.scales import BlockScales
from tilewright.schedules.cuda.gemm.space import CudaGemmSpace
from tilewright.schedules.gpu.columns.schedule import sum_bias
from tilewright.targets.cuda.hardware import LINE, SLAB


def plan(space: CudaGemmSpace, loops: cuda.Loops, c: lang.Config) -> None:
    grouped = bool(space.product.sizes)
    (op, gate), mma = loops.gated(grouped), loops.wgmma(space.product.a, space.product.b, c.columns)
    k_tile = LINE * 8 // mma.a.bits
    if space.product.windowed and space.product.of_weights:
        a = loops.operand(op, "a", mma.a, k_tile, copy=True)
        op, b = loops.gradient_im2col(op, mma.b, k_tile)
    elif space.product.windowed:
        a, b = loops.im2col(op, mma.b, k_tile)
    else:
        a = loops.operand(op, "a", mma.a, k_tile, copy=True)
        b = loops.operand(op, "b", mma.b, k_tile, copy=True, pad=space.pads_weights)
    if gate:
        b = cuda.OperandPair(b, loops.operand(gate, "b", mma.b, k_tile, copy=True))
    op = loops.hoist_scales(op, "float32" if space.promotes else mma.sum_type)
    scheduler = cuda.GroupedTileScheduler if grouped else cuda.TileScheduler
    scheduler = cuda.StreamKScheduler if c.team == "stream" else scheduler
    split, parts = space.splits(c)
    steps = larger(a.k_tiles, c.split)  # Each part of a short run-time K needs one, if of zeros.
    columns = c.columns // space.product.sums
    tiles = scheduler(op, c.rows, columns, steps, c.down, c.across, split, c.band, parts)
    partials = cuda.PartialSums(loops, op, parts) if parts > 1 or space.product.reorders else None
    consumers, pingpong = space.consumers(c), c.team == "pingpong"
    slabs = range(0, space.slabs(c) * SLAB, SLAB)  # Each consumer has an accumulator for each.
    if isinstance(tiles, cuda.StreamKScheduler):
        tiles.reserve(loops, space.streams(c), consumers * cuda.WARPGROUP)
    if space.skips_taps(c):
        tiles.depth = a.depth

    def mainloop() -> list[cuda.Registers]:
        """Keep one step's instructions in flight while the next are issued."""
        accs = [mma.accumulator(fill=0) for _ in slabs]
        first, last = tiles.k_range(grid)
        previous = cuda.Registers(1, "int32", 0)
        with order.turn(roles.group) if order else nullcontext(), cuda.loop(first, last) as step:
            stage, (a_tile, b_tile) = pipeline.take(state, first_row)
            with mma.group(*accs):
                for k in range(k_tile // mma.k):
                    for row, acc in zip(slabs, accs, strict=True):
                        mma.multiply(acc, a_tile, b_tile, k, row)
            mma.wait(1)
            with cuda.when(step > first):
                pipeline.release(previous[0])
            previous[0] = stage
        mma.wait(0, *accs)
        pipeline.release(previous[0])
        return accs

    def promoting_mainloop() -> list[cuda.Registers]:
        """Scale each step's products and add them in float32, while other warpgroups multiply."""
        accs = [cuda.Registers(mma.n // 2, fill=0) for _ in slabs]
        product, partial = lang.variable("product", mma.sum_type), mma.accumulator()
        scales = BlockScales(grid, op, at, slabs, c.columns) if space.block_scaled else None
        first, last = tiles.k_range(grid)
        with scales.loop(first, last, k_tile) if scales else cuda.loop(first, last) as step:
            stage, (a_tile, b_tile) = pipeline.take(state, first_row)
            term = cuda.scaled(product, op.a.scale, op.b.scale)
            term = lang.substitute(term, op.k.at(step * k_tile))
            # Unless this is hidden from it, ptxas gives each slab's products other registers.
            always = stage < c.stages if scales and len(slabs) > 1 else True
            for row, acc in zip(slabs, accs, strict=True):
                with mma.group():
                    for k in range(k_tile // mma.k):
                        mma.multiply(partial, a_tile, b_tile, k, row, fresh=k == 0 and always)
                if scales and row == 0:  # This hides behind the instructions just issued.
                    factors = scales.factors()
                mma.wait(0, partial)
                if row == slabs[-1]:
                    pipeline.release(stage)
                if scales:
                    terms = list(map(cuda.scaled, partial, factors[row // SLAB]))
                else:
                    terms = epilogue.fragments.values(term, product, partial, at.moved(rows=row))
                for i, value in enumerate(terms):
                    acc[i] += value
        return accs

    threads = cuda.WarpSpecialization.threads(consumers, space.trades_registers(c))
    persistent = c.split == 1 and c.team != "stream"
    with loops.launch(
        tiles.blocks, threads, cluster=tiles.cluster, persistent=persistent, early=True
    ) as grid:
        readers = 1 if pingpong else consumers
        pipeline = cuda.TmaPipeline(grid, {a: c.rows, b: c.columns}, c.stages, readers, tiles)
        stored = partials.op if partials else op
        staging = space.stored_columns(c), 4 * consumers, space.buffers(c)
        epilogue = cuda.Epilogue(grid, stored, *staging, scatter=space.scatters, aligned=True)
        order = cuda.OrderedBarrier(grid, consumers) if pingpong else None
        cuda.init_pipelines(grid, pipeline)
        tiles.start(grid)
        roles = cuda.WarpSpecialization(grid, consumers)

        with roles.producer(cluster_syncs=2 if split > 1 else int(tiles.cluster > 1)):
            state = pipeline.state()
            grid.await_inputs()
            with tiles.each(grid) as at:
                with cuda.loop(*tiles.k_range(grid)) as step:
                    k = (a.needed(grid.evaluate, at.batch, step) if tiles.depth else step) * k_tile
                    pipeline.load(state, (at.batch, at.row, k, at.end), (at.batch, at.column, k))
                if space.prefetches and persistent:
                    epilogue.prefetch(at, c.rows)

        with roles.consumers():
            state = pipeline.state()
            first_row = 0 if pingpong else cuda.bind(roles.group * len(slabs) * SLAB)
            grid.await_inputs()
            if pingpong:
                state.skip(roles.group * tiles.first_steps(grid))
            with tiles.each(grid, *((roles.group, consumers) if pingpong else ())) as at:
                at, stores = at.moved(rows=first_row), None
                accs = promoting_mainloop() if space.promotes else mainloop()
                if pingpong:
                    state.skip(tiles.next_steps(grid))
                if isinstance(tiles, cuda.StreamKScheduler):
                    stores = tiles.fix_up(grid, accs)
                if split > 1:
                    threads = consumers * cuda.WARPGROUP
                    accs, column, stores = cuda.cluster_reduce(grid, accs, threads, pipeline[0])
                    at = at.moved(columns=column)
                if partials:
                    at = partials.origin(at, tiles.part(grid))
                with cuda.when(stores):
                    for row, acc in zip(slabs, accs, strict=True):
                        epilogue.store(acc, at.moved(rows=row), gate)
            epilogue.drain()
            pipeline.drain()
    if partials:
        partials.reduce()
    sum_bias(loops)
