"""Attention in one pass over the keys, with the scores never leaving registers.

While a warpgroup takes the softmax of one block of scores, the tensor cores multiply its previous
block by the values. Keys are walked from the last to the first, so that the few blocks at an edge,
which need masking, come before the loop over the rest. For decoding, a cluster can split the keys.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from math import inf

from tvm import tirx

from tilewright.dsl.cuda import operands, ptx, wgmma
from tilewright.dsl.cuda.epilogue import Epilogue, Fragments
from tilewright.dsl.cuda.grid import Grid
from tilewright.dsl.cuda.heads import Heads
from tilewright.dsl.cuda.ir import WARPGROUP, Registers, all_of, cast, let, loop, when
from tilewright.dsl.cuda.operands import Source
from tilewright.dsl.cuda.pipeline import OrderedBarrier, Pipeline, WarpSpecialization, start
from tilewright.dsl.cuda.program import CudaProgram
from tilewright.dsl.cuda.softmax import OnlineSoftmax, round_to
from tilewright.dsl.cuda.tiles import TileOrigin, add_across_cluster
from tilewright.dsl.expr import Expr, map_reads, variables
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.patterns import attention
from tilewright.runtime.config import Config
from tilewright.schedules.cuda.attention.space import CudaAttentionSpace
from tilewright.targets.cuda.hardware import SLAB, ceil_div, owners


def schedule(declaration: Declaration, space: CudaAttentionSpace, config: Config) -> CudaProgram:
    atom = wgmma.Atom(space.type, space.type, config.columns)
    program = CudaProgram(declaration, space.machine, f"wgmma.{atom.name}")
    plan = _Plan(
        program, Heads.of(attention.Attention.of(declaration), space.packed), space, config
    )
    threads = WarpSpecialization.threads(config.warpgroups, trades=config.warpgroups > 1)
    blocks, split = plan.items * config.split, config.split
    with program.grid(blocks, threads, cluster=split, persistent=split == 1) as grid:
        plan.allocate(grid)
        roles = WarpSpecialization(grid, config.warpgroups)
        with roles.split():
            with roles.producer(cluster_syncs=3 * (split > 1)):
                plan.produce()
            with roles.consumers():
                plan.consume(roles.group)
    return program


class _Stream:
    """Tiles of one operand, through a ring of their own."""

    def __init__(self, grid: Grid, source: Source, size: int, stages: int, readers: int) -> None:
        self._grid, self._source, self._size = grid, source, size
        self.ring = Pipeline(grid, stages, source.tile(0, size).nbytes, readers)
        self._cursor = self.ring.cursor()

    def load(self, *at: Expr) -> None:
        stage = self.ring.acquire(self._cursor, self._source.arriving(self._size, at[1]))
        tile = self._source.tile(self.ring[stage], self._size)
        self._source.load(self._grid, tile, at, self.ring.full[stage])

    def take(self, first: Expr = 0) -> tuple[Expr, wgmma.Descriptor]:
        stage = self.ring.take(self._cursor)
        return stage, self._source.operand(self._source.tile(self.ring[stage], self._size), first)


class _Plan:
    def __init__(
        self, program: CudaProgram, heads: Heads, space: CudaAttentionSpace, config: Config
    ) -> None:
        self.program, self.heads, self.space, self.config = program, heads, space, config
        qk, pv, type = heads.scores, heads.output, space.type
        self.sources = (
            operands.source(program, qk, qk.a, qk.m, type, space.depth),
            operands.source(program, qk, qk.b, qk.n, type, space.depth),
            operands.source(program, pv, pv.b, pv.n, type, config.columns),
        )
        self.sources[1].trimmed &= heads.length is None
        self.rows = config.warpgroups * SLAB
        self.height = ceil_div(qk.m.size, self.rows)
        # Under a causal mask, a long tile and a short one make an item, so that all take as long.
        self.pairs = heads.lag is not None and space.tiles(config) > 2 * space.machine.threads
        self.items = qk.batch.size * ceil_div(self.height, 1 + self.pairs)

    def allocate(self, grid: Grid) -> None:
        config, space, pv = self.config, self.space, self.heads.output
        self.grid, groups, (query, key, value) = grid, config.warpgroups, self.sources
        self.keys = _Stream(grid, key, config.columns, config.stages, groups)
        self.values = _Stream(grid, value, space.width, config.stages, groups)
        self.queries = _Stream(grid, query, self.rows, space.query_stages(config), groups)
        columns = space.width // owners(space.width, config.split)
        self.epilogue = Epilogue(
            self.program,
            grid,
            pv,
            pv.epilogue,
            pv.total,
            columns,
            4 * groups,
            space.buffers(config),
        )
        self.turns = OrderedBarrier(grid, groups) if config.team == "pingpong" else None
        start(grid, self.keys.ring, self.values.ring, self.queries.ring)

    @contextmanager
    def each_tile(self) -> Iterator[TileOrigin]:
        """This block's tiles; of each head's, the last and so the longest comes first."""
        split, per_head = self.config.split, ceil_div(self.height, 1 + self.pairs)
        clusters = ptx.special("nctaid.x") // split
        with loop(self.grid.block // split, self.items, clusters) as item:
            head, nth = let(item // per_head), let(item % per_head)
            last = self.height - 1 - nth
            with loop(0, 1 + cast("int32", nth < last)) if self.pairs else nullcontext(0) as second:
                tile = tirx.Select(second > 0, nth, last) if self.pairs else last
                yield TileOrigin(head, let(tile * self.rows), 0)

    def read_scalars(self) -> None:
        """How many keys there are and the causal lag, and the scalars that logits read."""
        heads, evaluate = self.heads, self.program.evaluator(self.grid)
        self.grid.await_inputs()
        self.lag = None if heads.lag is None else let(cast("int32", evaluate(heads.lag, {})))
        self.length = cast("int32", heads.scores.n.size)
        if heads.length is not None:
            self.length = let(tirx.max(cast("int32", evaluate(heads.length, {})), 0))
        self.logit = map_reads(
            heads.scores.epilogue,
            lambda tensor, at: None if variables(at) else let(evaluate(tensor(*at), {})),
        )

    def blocks(self, at: TileOrigin) -> tuple[Expr, Expr, Expr]:
        """The blocks of keys for a tile: the first, the first at an edge, and one past the last."""
        keys, split = self.config.columns, self.config.split
        whole, end = self.length // keys, ceil_div(self.length, keys)
        if self.lag is not None:
            least, most = self.heads.positions(at.row, self.rows)
            whole = tirx.min(whole, (least + self.lag + 1) // keys)
            end = tirx.min((most + self.lag) // keys + 1, end)
        part, end = self.grid.block % split, tirx.max(end, split)
        first, end = let(part * end // split), let((part + 1) * end // split)
        return first, let(tirx.min(tirx.max(whole, first), end - 1)), end

    def first_key(self, block: Expr) -> Expr:
        """What lies past a given length may be NaN, so the last block moves back to end there."""
        first = block * self.config.columns
        if self.heads.length is None:
            return first
        return let(tirx.min(first, self.length - self.config.columns))

    def produce(self) -> None:
        self.read_scalars()
        with self.each_tile() as at:
            first, _, end = self.blocks(at)
            self.keys.load(at.batch, self.first_key(end - 1), 0)
            self.queries.load(at.batch, at.row, 0)
            with loop(0, end - first) as count:
                block = end - 1 - count
                with when(block > first):
                    self.keys.load(at.batch, self.first_key(block - 1), 0)
                self.values.load(at.batch, 0, self.first_key(block))

    def consume(self, group: Expr) -> None:
        grid, heads = self.grid, self.heads
        self.read_scalars()
        with self.each_tile() as at:
            first, edge, end = self.blocks(at)
            at, mine = at.moved(rows=group * SLAB), True
            walk = _Walk(self, group, at)
            walk.begin(end - 1)
            if heads.lag is not None or heads.length is not None:
                with loop(0, end - 1 - edge) as count:
                    walk.step(end - 2 - count, masked=True)
            with loop(0, edge - first) as count:
                walk.step(edge - 1 - count, masked=False)
            sums = walk.end()
            if grid.cluster > 1:
                room = self.keys.ring.address
                (sums,), column, mine = add_across_cluster(grid, [sums], WARPGROUP, room)
                at = at.moved(columns=column)
            with when(mine):
                self.epilogue.store(sums, at)
        self.epilogue.drain()


class _Walk:
    """One warpgroup's way through the keys for its 64 rows."""

    def __init__(self, plan: _Plan, group: Expr, at: TileOrigin) -> None:
        self.plan, self.group, self.at = plan, group, at
        type, qk, gain = plan.space.type, plan.heads.scores, plan.heads.gain
        self.qk = wgmma.Atom(type, type, plan.config.columns)
        self.pv = wgmma.Atom(type, type, plan.space.width)
        self.scores, self.sums = self.qk.sums(), self.pv.sums(fill=0)
        self.powers = Registers(len(self.scores) // 2, "uint32")
        self.softmax = OnlineSoftmax(gain or 1.0, wide=gain is None)
        self.fragments = Fragments(plan.program.evaluator(plan.grid), (qk.batch, qk.m, qk.n))
        self.query_stage, self.query = plan.queries.take(group * SLAB)

    def begin(self, block: Expr) -> None:
        stage = self.multiply_keys()
        wgmma.wait(0, self.scores)
        self.plan.keys.ring.release(stage)
        self.absorb(block, masked=True)
        round_to(self.qk.left, self.scores, self.powers)

    def step(self, block: Expr, masked: bool) -> None:
        plan = self.plan
        with plan.turns.turn(self.group) if plan.turns else nullcontext():
            key_stage = self.multiply_keys()
            value_stage = self.multiply_values()
        wgmma.wait(1, self.scores)
        plan.keys.ring.release(key_stage)
        self.absorb(block, masked)
        wgmma.wait(0, self.sums, self.scores, self.powers)
        plan.values.ring.release(value_stage)
        round_to(self.qk.left, self.scores, self.powers)
        self.softmax.rescale(self.sums)

    def end(self) -> Registers:
        self.plan.queries.ring.release(self.query_stage)
        stage = self.multiply_values()
        wgmma.wait(0, self.sums, self.powers)
        self.plan.values.ring.release(stage)
        self.softmax.normalize(self.plan.grid, self.sums)
        return self.sums

    def multiply_keys(self) -> Expr:
        stage, keys = self.plan.keys.take()
        with wgmma.batch():
            for k in range(self.plan.space.depth // 16):
                self.qk.multiply(self.scores, self.query, keys, k, fresh=k == 0)
        return stage

    def multiply_values(self) -> Expr:
        stage, values = self.plan.values.take()
        with wgmma.batch(self.sums, self.powers):
            for k in range(len(self.powers) // 4):
                self.pv.multiply(self.sums, list(self.powers)[4 * k : 4 * k + 4], values, k)
        return stage

    def absorb(self, block: Expr, masked: bool) -> None:
        plan, scores, qk = self.plan, self.scores, self.plan.heads.scores
        at = self.at.moved(columns=plan.first_key(block))
        if plan.heads.gain is None:
            for i, logit in enumerate(self.fragments.values(plan.logit, qk.total, scores, at)):
                scores[i] = logit
        for i in range(len(scores) if masked else 0):
            if (seen := self.sees(block, *self.fragments.index(at, i))) is not True:
                scores[i] = tirx.Select(seen, scores[i], cast("float32", -inf))
        self.softmax.absorb(scores)

    def sees(self, block: Expr, row: Expr, key: Expr) -> Expr:
        plan, heads, keys = self.plan, self.plan.heads, self.plan.config.columns
        exists = key < plan.length if heads.scores.n.size % keys else True
        return all_of(
            exists if heads.length is None else key >= block * keys,
            True if plan.lag is None else key <= heads.position(row) + plan.lag,
        )
