"""Attention in one pass over the keys, with the scores never leaving registers.

producer, for each tile of queries:  TMA loads it, and then each block of keys and of values
consumers, for 64 queries each, and each block n of keys from the last to the first:
    scores = q x keys[n]             and, behind it,  acc += probabilities x values[n + 1]
    probabilities = online softmax(scores), while that second product runs;  rescale acc
dst = epilogue(acc / row sum)

The few blocks at an edge, which need masking, thus come before the loop over the rest. For
decoding, a cluster can split the keys.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from math import inf

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, cuda
from tilewright.problems.dtypes import DType
from tilewright.schedules.cuda.attention.softmax import OnlineSoftmax
from tilewright.schedules.cuda.attention.space import CudaAttentionSpace
from tilewright.targets.cuda.hardware import SLAB, owners
from tilewright.targets.sizes import ceil_div


def plan(space: CudaAttentionSpace, loops: cuda.Loops, c: lang.Config) -> None:
    attend(space, loops, c, loops.attention(space.packed), space.type)


def attend(
    space: CudaAttentionSpace, loops: cuda.Loops, c: lang.Config, heads: cuda.Heads, type: DType
) -> None:
    """Queries and keys are multiplied as that `type`, and values as that of the space."""
    qk, pv = loops.wgmma(type, type, c.columns), loops.wgmma(space.type, space.type, space.width)
    head_size, groups = ceil_div(space.head_size, qk.k) * qk.k, c.warpgroups
    q = loops.operand(heads.scores, "a", type, head_size, copy=True)
    k = loops.operand(heads.scores, "b", type, head_size, copy=True)
    v = loops.operand(heads.output, "b", space.type, c.columns, copy=True)
    k.trimmed &= heads.length is None
    block = _Block(heads, space, c)

    threads = cuda.WarpSpecialization.threads(groups, trades=groups > 1)
    with loops.launch(
        block.items * c.split, threads, cluster=c.split, persistent=c.split == 1, early=True
    ) as grid:
        keys = _Tiles(grid, {k: c.columns}, c.stages, groups)
        values = _Tiles(grid, {v: space.width}, c.stages, groups)
        queries = _Tiles(grid, {q: block.rows}, space.query_stages(c), groups)
        columns = space.width // owners(space.width, c.split)
        epilogue = cuda.Epilogue(grid, heads.output, columns, 4 * groups, space.buffers(c))
        order = cuda.OrderedBarrier(grid, groups) if c.team == "pingpong" else None
        cuda.init_pipelines(grid, keys, values, queries)
        roles = cuda.WarpSpecialization(grid, groups)
        turn = partial(order.turn, roles.group) if order else nullcontext

        with roles.producer(cluster_syncs=3 * (c.split > 1)):
            block.read_scalars(grid)
            with block.each_tile() as at:
                first, _, end = block.key_blocks(at)
                keys.load(keys.position, (at.batch, block.first_key(end - 1), 0))
                queries.load(queries.position, (at.batch, at.row, 0))
                with cuda.loop(0, end - first) as count:
                    n = end - 1 - count
                    with cuda.when(n > first):
                        keys.load(keys.position, (at.batch, block.first_key(n - 1), 0))
                    values.load(values.position, (at.batch, 0, block.first_key(n)))

        with roles.consumers():
            block.read_scalars(grid)
            with block.each_tile() as at:
                first, edge, end = block.key_blocks(at)
                at, stores = at.moved(rows=roles.group * SLAB), None
                mainloop = _Mainloop(block, qk, pv, keys, values, at)
                stage, (query,) = queries.take(queries.position, roles.group * SLAB)
                mainloop.begin(query, end - 1)
                if block.is_ragged:
                    with cuda.loop(0, end - 1 - edge) as count:
                        mainloop.step(query, end - 2 - count, turn(), masked=True)
                with cuda.loop(0, edge - first) as count:
                    mainloop.step(query, edge - 1 - count, turn(), masked=False)
                queries.release(stage)
                acc = mainloop.end()
                if c.split > 1:
                    (acc,), column, stores = cuda.cluster_reduce(
                        grid, [acc], cuda.WARPGROUP, keys[0]
                    )
                    at = at.moved(columns=column)
                with cuda.when(stores):
                    epilogue.store(acc, at)
            epilogue.drain()


class _Tiles(cuda.TmaPipeline):
    """The pipeline of one operand, with each thread's `position` in it."""

    def __init__(
        self, grid: cuda.Grid, tiles: dict[cuda.Operand, int], stages: int, consumers: int
    ) -> None:
        super().__init__(grid, tiles, stages, consumers)
        self.position = self.state()


class _Block:
    """Which tiles of queries a block takes, and which keys they see."""

    def __init__(self, heads: cuda.Heads, space: CudaAttentionSpace, c: lang.Config) -> None:
        self.heads, self.c, self.rows = heads, c, c.warpgroups * SLAB
        self.height, causal = (
            ceil_div(heads.scores.m.size, self.rows),
            heads.causal_offset is not None,
        )
        self.is_ragged = causal or heads.length is not None
        # Under a causal mask, a long tile and a short one make an item, so that all take as long.
        self.pairs = causal and space.tiles(c) > 2 * space.machine.threads
        self.items = heads.scores.batch.size * ceil_div(self.height, 1 + self.pairs)

    @contextmanager
    def each_tile(self) -> Iterator[cuda.TileOrigin]:
        """This block's tiles; of each head's, the last and so the longest comes first."""
        split, per_head = self.c.split, ceil_div(self.height, 1 + self.pairs)
        clusters = self.grid.launched() // split
        with cuda.loop(self.grid.block // split, self.items, clusters) as item:
            head, nth = cuda.bind(item // per_head), cuda.bind(item % per_head)
            last = self.height - 1 - nth
            with (
                cuda.loop(0, 1 + lang.cast(nth < last, "int32"))
                if self.pairs
                else nullcontext(0) as second
            ):
                tile = cuda.select(second > 0, nth, last) if self.pairs else last
                yield cuda.TileOrigin(head, cuda.bind(tile * self.rows), 0)

    def read_scalars(self, grid: cuda.Grid) -> None:
        """How many keys there are and the causal offset, and the scalars that logits read."""
        self.grid, heads, evaluate = grid, self.heads, grid.evaluate
        grid.await_inputs()
        self.causal_offset = (
            None
            if heads.causal_offset is None
            else cuda.bind(lang.cast(evaluate(heads.causal_offset, {}), "int32"))
        )
        self.length = lang.cast(heads.scores.n.size, "int32")
        if heads.length is not None:
            self.length = cuda.bind(
                cuda.greatest(lang.cast(evaluate(heads.length, {}), "int32"), 0)
            )
        self.logit = evaluate.with_scalars(heads.scores.epilogue)

    def key_blocks(self, at: cuda.TileOrigin) -> tuple[Expr, Expr, Expr]:
        """The blocks of keys for a tile: the first, the first at an edge, and one past the last."""
        keys, split = self.c.columns, self.c.split
        whole, end = self.length // keys, -(-self.length // keys)
        if self.causal_offset is not None:
            least, most = self.heads.positions(at.row, self.rows)
            whole = cuda.least(whole, (least + self.causal_offset + 1) // keys)
            end = cuda.least((most + self.causal_offset) // keys + 1, end)
        part, end = self.grid.block % split, cuda.greatest(end, split)
        first, end = cuda.bind(part * end // split), cuda.bind((part + 1) * end // split)
        return first, cuda.bind(cuda.least(cuda.greatest(whole, first), end - 1)), end

    def first_key(self, n: Expr) -> Expr:
        """What lies past a given length may be NaN, so the last block moves back to end there."""
        first = n * self.c.columns
        if self.heads.length is None:
            return first
        return cuda.bind(cuda.least(first, self.length - self.c.columns))

    def sees(self, n: Expr, row: Expr, key: Expr) -> Expr | None:
        """Whether a row attends to a key of block `n`. None says that it always does."""
        heads, keys, offset = self.heads, self.c.columns, self.causal_offset
        exists = key < self.length if heads.scores.n.size % keys else None
        earlier = None if offset is None else key <= heads.position(row) + offset
        return lang.all_of([exists if heads.length is None else key >= n * keys, earlier])


class _Mainloop:
    """One warpgroup's way through the keys, for the 64 queries `at` an origin."""

    def __init__(
        self,
        block: _Block,
        qk: cuda.Wgmma,
        pv: cuda.Wgmma,
        keys: _Tiles,
        values: _Tiles,
        at: cuda.TileOrigin,
    ) -> None:
        self.block, self.qk, self.pv, self.keys, self.values, self.at = (
            block,
            qk,
            pv,
            keys,
            values,
            at,
        )
        self.scores, self.acc = qk.accumulator(), pv.accumulator(fill=0)
        self.probabilities = cuda.Registers(len(self.scores) // 2, "uint32")
        self.softmax = OnlineSoftmax(block.grid, block.heads.scale)
        self.fragments = cuda.Fragments(block.grid, block.heads.scores)

    def begin(self, query: cuda.Descriptor, n: Expr) -> None:
        stage = self.multiply_keys(query)
        self.qk.wait(0, self.scores)
        self.keys.release(stage)
        self.absorb(n, masked=True)
        self.round_probabilities()

    def step(
        self, query: cuda.Descriptor, n: Expr, turn: AbstractContextManager[None], masked: bool
    ) -> None:
        with turn:
            key_stage = self.multiply_keys(query)
            value_stage = self.multiply_values()
        self.qk.wait(1, self.scores)
        self.keys.release(key_stage)
        self.absorb(n, masked)
        self.pv.wait(0, self.acc, self.scores, self.probabilities)
        self.values.release(value_stage)
        self.round_probabilities()
        self.softmax.rescale(self.acc)

    def end(self) -> cuda.Registers:
        stage = self.multiply_values()
        self.pv.wait(0, self.acc, self.probabilities)
        self.values.release(stage)
        self.softmax.normalize(self.acc)
        return self.acc

    def multiply_keys(self, query: cuda.Descriptor) -> Expr:
        stage, (keys,) = self.keys.take(self.keys.position)
        with self.qk.group():
            for k in range(query.k // self.qk.k):
                self.qk.multiply(self.scores, query, keys, k, fresh=k == 0)
        return stage

    def multiply_values(self) -> Expr:
        stage, (values,) = self.values.take(self.values.position)
        with self.pv.group(self.acc, self.probabilities):
            for k in range(len(self.probabilities) // 4):
                self.pv.multiply(self.acc, list(self.probabilities)[4 * k : 4 * k + 4], values, k)
        return stage

    def absorb(self, n: Expr, masked: bool) -> None:
        block, scores, qk = self.block, self.scores, self.block.heads.scores
        at = self.at.moved(columns=block.first_key(n))
        if block.heads.scale is None:
            for i, logit in enumerate(self.fragments.values(block.logit, qk.total, scores, at)):
                scores[i] = logit
        for i in range(len(scores) if masked else 0):
            if (seen := block.sees(n, *self.fragments.index(at, i))) is not None:
                scores[i] = cuda.select(seen, scores[i], lang.cast(-inf, "float32"))
        self.softmax.absorb(scores)
        if (factor := block.heads.keep) is not None:
            for i, keep in enumerate(self.fragments.values(factor, qk.total, scores, at)):
                scores[i] *= keep

    def round_probabilities(self) -> None:
        """They become the A of the next product: four words for each 16 keys."""
        for i, word in enumerate(self.block.grid.pack(self.pv.a, list(self.scores))):
            self.probabilities[i] = word
