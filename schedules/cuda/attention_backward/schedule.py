"""The gradients of attention in two launches, whose scores never leave registers.

for each tile of queries, and each step of keys that it sees:
    scores = q x keys;  diffs = diff_dst x values;  p = online softmax(scores)
    diff_query += p * (diffs - their mean so far) x keys,  corrected as that mean moves
    at the end, store each row's maximum, total and mean
for each tile of keys, and each step of the queries that see it, in all heads of its group:
    scores' = keys x q;  diffs' = values x diff_dst;  p' = softmax(scores'), by those statistics
    diff_value += p' x diff_dst;  diff_key += p' * (diffs' - mean) x q

Sums are always taken in the same order, so results repeat bit for bit. A head of over 128 takes a
launch of each kind for each part of its columns.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, cuda
from tilewright.problems.dtypes import DType
from tilewright.problems.tensor import TensorSpec
from tilewright.schedules.cuda.attention_backward.softmax import STATISTICS, OnlineGradient
from tilewright.schedules.cuda.attention_backward.space import PART, AttentionBackwardSpace
from tilewright.targets.cuda.hardware import SLAB
from tilewright.targets.sizes import ceil_div, round_up


def plan(space: AttentionBackwardSpace, loops: cuda.Loops, c: lang.Config) -> None:
    passes = _Passes(space, loops, c)
    for column in range(0, space.head_size, PART):
        passes.over_queries(column)
    for column in range(0, max(space.head_size, space.width), PART):
        passes.over_keys(column)
    for partial in passes.partials:
        partial.reduce()


class _Passes:
    def __init__(self, space: AttentionBackwardSpace, loops: cuda.Loops, c: lang.Config) -> None:
        self.space, self.loops, self.c, self.rows = space, loops, c, c.warpgroups * SLAB
        self.op = op = cuda.HeadGradients.of(loops.declaration)
        products = (op.heads.scores, space.head_size), (op.diffs, space.width)
        self.queries, self.keys = (
            [loops.operand(each, side, space.type, size, copy=True) for each, size in products]
            for side in "ab"
        )
        for operand in (*self.queries, *self.keys):
            operand.trimmed = False  # Its rows are summed over too.
        self.padded = round_up(space.queries, self.rows)
        shape = space.heads, STATISTICS, self.padded
        self.statistics = loops.allocate(TensorSpec.plain(shape, DType.F32))
        outputs = op.key, op.value
        self.partials = [cuda.PartialSums(loops, each, c.split) for each in outputs if c.split > 1]
        self.outputs = [partial.op for partial in self.partials] or outputs

    def over_queries(self, column: int) -> None:
        op, space, step = self.op, self.space, self.c.key_step
        mma = self.summing(space.head_size, column)
        with self.launch(space.heads, space.queries) as grid:
            epilogue = cuda.Epilogue(grid, op.query, mma.n, 4 * self.c.warpgroups, 1)
            block = _Block(self, grid, self.queries, self.keys, step, by_key=False)

            with block.roles.producer(), block.each_tile() as at:
                block.own.load(at.batch, at.row)
                with cuda.loop(0, block.key_steps(at)) as n:
                    block.streamed.load(at.batch, n * step)

            with block.roles.consumers():
                with block.each_tile() as tile:
                    at, own = tile.moved(rows=block.first_row), block.own.take()
                    softmax = OnlineGradient(grid, op.heads.scale)
                    covariance, keys = mma.accumulator(fill=0), mma.accumulator(fill=0)
                    with cuda.loop(0, block.key_steps(tile)) as n:
                        stage, here = block.streamed.take(), at.moved(columns=n * step)
                        scores, diffs = block.start_products(own, stage)
                        block.finish_scores(scores, here)
                        softmax.absorb(scores)
                        block.mma.wait(0, diffs, scores)
                        for i, keep in enumerate(block.keeps(diffs, here)):
                            diffs[i] *= keep
                        softmax.centre(scores, diffs, covariance, keys)
                        b = stage.transposed(0, column)
                        words = [
                            block.add(mma, *x, b) for x in ((covariance, diffs), (keys, scores))
                        ]
                        mma.wait(0, covariance, keys, *words)
                        block.streamed.release(stage.index)
                    block.own.release(own.index)
                    softmax.update(covariance, keys)
                    self.store_statistics(grid, softmax, at)
                    epilogue.store(covariance, at.moved(columns=column))
                epilogue.drain()

    def over_keys(self, column: int) -> None:
        op, space, step = self.op, self.space, self.c.query_step
        sizes = enumerate((space.head_size, space.width))
        mmas = {which: self.summing(size, column) for which, size in sizes if size > column}
        with self.launch(self.c.split * space.shared_heads, space.keys) as grid:
            epilogues = {
                which: cuda.Epilogue(grid, self.outputs[which], mma.n, 4 * self.c.warpgroups, 1)
                for which, mma in mmas.items()
            }
            block = _Block(self, grid, self.keys, self.queries, step, by_key=True)

            with block.roles.producer(), block.each_tile() as at:
                block.own.load(at.batch % space.shared_heads * op.group, at.row)
                with block.each_query_step(at) as (head, row):
                    rows = [self.statistic(grid, head, n, row) for n in range(STATISTICS)]
                    block.streamed.load(head, row, rows)

            with block.roles.consumers():
                with block.each_tile() as tile:
                    at, own = tile.moved(rows=block.first_row), block.own.take()
                    softmax = OnlineGradient(grid, op.heads.scale)
                    sums = {which: mma.accumulator(fill=0) for which, mma in mmas.items()}
                    with block.each_query_step(tile) as (head, row):
                        stage, here = block.streamed.take(), cuda.TileOrigin(head, row, at.row)
                        scores, diffs = block.start_products(own, stage)
                        block.finish_scores(scores, here)
                        for i, (base, share) in stage.statistics(grid, 0, 1):
                            scores[i] = softmax.probability(scores[i], base, share)
                        block.mma.wait(0, diffs, scores)
                        keeps = block.keeps(diffs, here)
                        for i, (mean,) in stage.statistics(grid, 2):
                            diff = diffs[i] * keeps[i] if keeps else diffs[i]
                            diffs[i] = scores[i] * (diff - mean)
                            if keeps:
                                scores[i] *= keeps[i]
                        words = [
                            block.add(mma, sums[n], (diffs, scores)[n], stage.transposed(n, column))
                            for n, mma in mmas.items()
                        ]
                        block.mma.wait(0, *sums.values(), *words)
                        block.streamed.release(stage.index)
                    block.own.release(own.index)
                    for which, epilogue in epilogues.items():
                        epilogue.store(sums[which], at.moved(columns=column))
                for epilogue in epilogues.values():
                    epilogue.drain()

    def summing(self, size: int, column: int) -> cuda.Wgmma:
        return self.loops.wgmma(self.space.type, self.space.type, min(PART, size - column))

    @contextmanager
    def launch(self, heads: int, length: int) -> Iterator[cuda.Grid]:
        groups, self.height = self.c.warpgroups, ceil_div(length, self.rows)
        self.tiles = heads * self.height
        # Under a causal mask, a block takes a long tile and a short one, so that all take as long.
        causal = self.op.heads.causal_offset is not None
        self.run = 1 + (causal and self.tiles > self.space.machine.threads)
        threads = cuda.WarpSpecialization.threads(groups, trades=groups > 1)
        blocks = ceil_div(self.tiles, self.run)
        with self.loops.launch(blocks, threads, persistent=True, early=True) as grid:
            yield grid

    def statistic(self, grid: cuda.Grid, head: Expr, which: int, row: Expr) -> Expr:
        """Its address in device memory."""
        line = lang.cast(head, grid.evaluate.index_type) * STATISTICS + which
        return grid.address(self.statistics, line * self.padded + row, "float32")

    def store_statistics(
        self, grid: cuda.Grid, softmax: OnlineGradient, at: cuda.TileOrigin
    ) -> None:
        first, across = cuda.fragment_origin(grid)
        with cuda.when(across == 0):
            for row in range(2):
                for which, value in enumerate(softmax.statistics(row)):
                    address = self.statistic(grid, at.batch, which, at.row + first + 8 * row)
                    grid.store("global", address, [value])


@dataclass(frozen=True)
class _Stage:
    """Its `index` in a pipeline, and the addresses of a tile of each operand and of statistics."""

    index: Expr
    operands: Sequence[cuda.Operand]
    rows: int
    addresses: Sequence[Expr]

    def tile(self, which: int, first: Expr = 0) -> cuda.Descriptor:
        """For a sum over the head, from its `first` row on."""
        x = self.operands[which]
        return x.descriptor(x.tile(self.addresses[which], self.rows), first)

    def transposed(self, which: int, column: int) -> cuda.Descriptor:
        """For a sum over its rows, from a column of the head on."""
        x = self.operands[which]
        tile = x.tile(self.addresses[which], self.rows)
        return cuda.Descriptor(tile, x.type, not x.transposed, column)

    def statistics(self, grid: cuda.Grid, *which: int) -> Iterator[tuple[int, list[Expr]]]:
        """For each sum of a product that has its rows for columns, those of that row."""
        first = cuda.bind(self.addresses[-1] + grid.lane % 4 * 8)
        for row in range(0, self.rows, 8):
            pairs = [
                grid.load("shared", first + 4 * (n * self.rows + row), 2, "float32") for n in which
            ]
            for i in range(4):
                yield row // 2 + i, [pair[i % 2] for pair in pairs]


class _Tiles(cuda.Pipeline):
    """Stages of so many `rows` of two operands, and perhaps of their statistics."""

    def __init__(
        self,
        grid: cuda.Grid,
        operands: Sequence[cuda.Operand],
        rows: int,
        stages: int,
        consumers: int,
        statistics: int = 0,
    ) -> None:
        self.grid, self.operands, self.rows = grid, operands, rows
        first, second = (x.tile(0, rows).nbytes for x in operands)
        self.offsets, self.size = (0, first, first + second), first + second + 4 * rows * statistics
        super().__init__(grid, stages, self.size, consumers, by_thread=statistics > 0)
        self.position = self.state()

    def load(self, batch: Expr, row: Expr, statistics: Sequence[Expr] = ()) -> None:
        stage, size = self.acquire(self.position, self.size), 4 * self.rows
        for x, offset in zip(self.operands, self.offsets, strict=False):
            x.load(
                self.grid,
                x.tile(self[stage] + offset, self.rows),
                (batch, row, 0),
                self.full[stage],
            )
        for n, source in enumerate(statistics):
            cuda.bulk_copy(self[stage] + self.offsets[2] + n * size, source, size, self.full[stage])

    def take(self) -> _Stage:
        stage = self.wait(self.position)
        return _Stage(stage, self.operands, self.rows, [self[stage] + x for x in self.offsets])


class _Block:
    """What both launches do. A block holds a tile of its `own` rows, which are keys if it works
    `by_key` and otherwise queries, while the others are `streamed` by, a `step` at a time."""

    def __init__(
        self,
        passes: _Passes,
        grid: cuda.Grid,
        own: Sequence[cuda.Operand],
        streamed: Sequence[cuda.Operand],
        step: int,
        by_key: bool,
    ) -> None:
        space, c = passes.space, passes.c
        self.passes, self.grid, self.heads, self.by_key = passes, grid, passes.op.heads, by_key
        self.mma = passes.loops.wgmma(space.type, space.type, step)
        self.own = _Tiles(grid, own, passes.rows, space.tile_stages(c), c.warpgroups)
        self.streamed = _Tiles(grid, streamed, step, c.stages, c.warpgroups, STATISTICS * by_key)
        cuda.init_pipelines(grid, self.own, self.streamed)
        self.roles = cuda.WarpSpecialization(grid, c.warpgroups)
        self.first_row = cuda.bind(self.roles.group * SLAB)
        self.fragments = cuda.Fragments(grid, self.heads.scores, transposed=by_key)

    @contextmanager
    def each_tile(self) -> Iterator[cuda.TileOrigin]:
        """Read the scalars, and go through this block's tiles: a head's last, its first, ..."""
        grid, heads, p = self.grid, self.heads, self.passes
        grid.await_inputs()
        self.logit, offset = grid.evaluate.with_scalars(heads.scores.epilogue), heads.causal_offset
        self.keep = None if heads.keep is None else grid.evaluate.with_scalars(heads.keep)
        self.offset = None if offset is None else lang.cast(grid.evaluate(offset, {}), "int32")
        with (
            cuda.loop(grid.block * p.run, p.tiles, grid.launched() * p.run) as first,
            cuda.loop(first, cuda.least(first + p.run, p.tiles)) as item,
        ):
            nth = cuda.bind(item % p.height)
            tile = cuda.select(nth % 2 == 0, p.height - 1 - nth // 2, nth // 2)
            yield cuda.TileOrigin(cuda.bind(item // p.height), cuda.bind(tile * p.rows), 0)

    def key_steps(self, tile: cuda.TileOrigin) -> Expr:
        """How many a tile of queries sees."""
        keys, step = self.heads.scores.n.size, self.mma.n
        if self.offset is None:
            return ceil_div(keys, step)
        seen = self.heads.positions(tile.row, self.passes.rows)[1] + self.offset + 1
        return cuda.bind((cuda.least(seen, keys) + step - 1) // step)

    @contextmanager
    def each_query_step(self, tile: cuda.TileOrigin) -> Iterator[tuple[Expr, Expr]]:
        """The head and the first query of each step that sees a tile of keys. Under a split,
        the tile's batch index counts the part too, which takes every so-many-th step."""
        p, step = self.passes, self.mma.n
        part, shared = (
            cuda.bind(x) for x in lang.unflatten(tile.batch, [p.c.split, p.space.shared_heads])
        )
        first = 0 if self.offset is None else cuda.greatest(tile.row - self.offset, 0) // step
        with (
            cuda.loop(shared * p.op.group, (shared + 1) * p.op.group) as head,
            cuda.loop(first + part, ceil_div(self.heads.queries, step), p.c.split) as n,
        ):
            yield head, cuda.bind(n * step)

    def start_products(self, own: _Stage, streamed: _Stage) -> list[cuda.Registers]:
        """The scores and the diffs, as a group each."""
        mma, products = self.mma, [self.mma.accumulator(), self.mma.accumulator()]
        for which, acc in enumerate(products):
            a, b = own.tile(which, self.first_row), streamed.tile(which)
            with mma.group():
                for k in range(a.k // mma.k):
                    mma.multiply(acc, a, b, k, fresh=k == 0)
        return products

    def finish_scores(self, scores: cuda.Registers, at: cuda.TileOrigin) -> None:
        """Wait for them, make them logits unless a scale is all that takes, and mask an edge."""
        heads, keys = self.heads, self.heads.scores.n.size
        self.mma.wait(1, scores)
        if heads.scale is None:
            for i, x in enumerate(
                self.fragments.values(self.logit, heads.scores.total, scores, at)
            ):
                scores[i] = x
        ragged = keys % self.mma.n and not self.by_key  # A row of keys past the end is dropped.

        def sees(row: Expr, key: Expr) -> Expr | None:
            earlier = None if self.offset is None else key <= row + self.offset
            return lang.all_of([key < keys if ragged else None, earlier])

        last = at.column + (SLAB if self.by_key else self.mma.n) - 1
        if (whole := sees(at.row, last)) is not None:
            with cuda.when(~whole):
                for i in range(len(scores)):
                    seen = sees(*self.fragments.index(at, i))
                    scores[i] = cuda.select(seen, scores[i], lang.cast(-inf, "float32"))

    def keeps(self, like: cuda.Registers, at: cuda.TileOrigin) -> list[Expr]:
        """Dropout's factor for each score, if there is dropout."""
        if self.keep is None:
            return []
        return self.fragments.values(self.keep, self.heads.scores.total, like, at)

    def add(
        self, mma: cuda.Wgmma, acc: cuda.Registers, a: cuda.Registers, b: cuda.Descriptor
    ) -> cuda.Registers:
        """Start `acc += a x b`, and return the words to which `a` is rounded."""
        words = cuda.Registers.of(self.grid.pack(mma.a, list(a)))
        with mma.group(acc, words):
            for k in range(len(words) // 4):
                mma.multiply(acc, list(words)[4 * k : 4 * k + 4], b, k)
        return words
