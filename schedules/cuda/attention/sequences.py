"""Blocks and their main loop where each sequence has its own length, pages or 8-bit keys."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, cuda
from tilewright.problems.dtypes import DType
from tilewright.schedules.cuda.attention.blocks import Block
from tilewright.schedules.cuda.attention.mainloop import Mainloop
from tilewright.schedules.cuda.attention.space import CudaAttentionSpace
from tilewright.targets.sizes import ceil_div

# f16 holds every value of the type exactly, times any power of two from this up to 1.
_LEAST_POWER = {DType.S8: 2.0**-24, DType.F8_E4M3: 2.0**-15, DType.F8_E5M2: 2.0**-8}


class SequenceBlock(Block):
    """A tile has `step` queries of one sequence, for all the heads that share its keys.

    In a packed batch, the launch takes the sequences with more queries than the `fewest` if the
    space is mixed, and otherwise those that fit one tile.
    """

    heads: cuda.SequenceHeads

    def __init__(
        self,
        loops: cuda.Loops,
        heads: cuda.SequenceHeads,
        space: CudaAttentionSpace,
        c: lang.Config,
    ) -> None:
        super().__init__(loops, heads, space, c)
        self.step, self.fewest, self.is_ragged = self.rows // heads.group, 0, True
        (self._sample, samples), (_, self._sets) = heads.scores.batch.extents.items()
        self._height = ceil_div(heads.queries, self.step) if heads.starts is None else 1
        self._tiles, self._owners = samples * self._height, None
        for table in heads.tables:
            loops.store_reduction(table)
        if heads.starts is not None and space.is_mixed:
            self._owners = lang.segments(heads.starts, heads.queries, self.step, spare=1)
            loops.store_reduction(self._owners)
            (self._tiles,) = lang.shape(self._owners)
        self.items = self._tiles * self._sets
        self.operands = [
            cuda.TokenOperand(loops, heads, "query", self.step, space.head_size),
            cuda.TokenOperand(loops, heads, "key", c.columns, space.head_size),
            cuda.TokenOperand(loops, heads, "value", c.columns, c.columns),
        ]

    def prepare(self, grid: cuda.Grid, columns: int) -> cuda.Epilogue:
        space, c, (_, k, v) = self.space, self.c, self.operands
        if space.is_narrow:
            self.wide_keys = k.widened(grid, c.columns, space.type)
            self.wide_values = v.widened(grid, space.width, space.type)
            self.scales = grid.shared(8 * c.columns, 1024)
        return cuda.Epilogue(grid, self.heads.output, columns, 4 * c.warpgroups, scatter=True)

    @contextmanager
    def each_tile(self, is_producer: bool = False) -> Iterator[cuda.TileOrigin]:
        """Last and so longest first, and dealt to and fro, so that all blocks take as long."""
        heads, split, items = self.heads, self.c.split, lang.cast(self.items, "int32")
        clusters, own = cuda.bind(self.grid.launched() // split), self.grid.block // split
        with cuda.loop(0, (items + clusters - 1) // clusters) as turn:
            place = cuda.select(turn % 2 == 0, own, clusters - 1 - own)
            item = cuda.bind(items - 1 - turn * clusters - place)
            with cuda.when(item >= 0):
                sample, first, end, is_own = self._queries(cuda.bind(item // self._sets))
                with cuda.when(is_own):
                    self.read_length({self._sample: sample})
                    last = cuda.least(end, first + self.step)
                    batch = cuda.bind(sample * self._sets + item % self._sets)
                    rows = (cuda.bind(query * heads.group) for query in (first, last))
                    yield cuda.TileOrigin(batch, next(rows), 0, next(rows))

    def _queries(self, tile: Expr) -> tuple[Expr, Expr, Expr, Expr | None]:
        """A tile's sample, its first query, the end of the sample's, and whether it is to run."""
        starts = self.heads.starts
        if starts is None:
            first = cuda.bind(tile % self._height * self.step)
            return (
                cuda.bind(tile // self._height),
                first,
                lang.cast(self.heads.queries, "int32"),
                None,
            )

        def entry(table: lang.Tensor, at: Expr) -> Expr:
            return cuda.bind(self.grid.evaluate(table(lang.index(at)), {}))

        sample = tile if self._owners is None else entry(self._owners, tile)
        start, end = entry(starts, sample), entry(starts, sample + 1)
        if self._owners is None:
            return sample, start, end, lang.all_of([start < end, end - start <= self.step])
        first = cuda.bind(start + (tile - start // self.step - sample) * self.step)
        return sample, first, end, lang.all_of([first < end, end - start > self.fewest])


class CacheMainloop(Mainloop):
    """What lies past a sequence's length may be NaN, so those values are cleared.

    All consumers share the widening of 8-bit keys and values, each thread taking a part of one
    token. It also fetches that token's scales, a step ahead, which go to the scores and the
    probabilities through shared memory.
    """

    block: SequenceBlock

    def begin(self, n: Expr) -> None:
        block, grid = self.block, self.block.grid
        self._threads = block.c.warpgroups * cuda.WARPGROUP
        if block.space.is_narrow:
            self._line = cuda.bind(grid.thread % block.c.columns)
            self._scales, self._powers = cuda.Registers(2), cuda.Registers(2, fill=1)
            self._taken = cuda.Registers(1, "int32")
            self._fetch_scales(n)
        super().begin(n)
        used, position = cuda.bind(block.length - block.first_key(n)), self.values.position
        if not block.space.is_narrow:
            with cuda.when(used < block.c.columns):
                self.values.full.wait(position.stage, position.phase)
                tile = block.operands[2].tile(self.values[position.stage], block.space.width)
                cuda.clear_lines(grid, tile, cuda.greatest(used, 0))

    def take_keys(self, n: Expr) -> tuple[Expr, list[cuda.Descriptor]]:
        block, grid = self.block, self.block.grid
        if not block.space.is_narrow:
            return super().take_keys(n)
        stage = self.keys.wait(self.keys.position)
        with block.wide_keys.filling(self.keys[stage], self._threads) as keys:
            scales = list(map(cuda.bind, self._scales))
            if self._splits_scale:  # Times all of a small scale, probabilities would underflow.
                size = lang.clamp(lang.absolute(scales[1]), _LEAST_POWER[block.operands[2].type], 1)
                self._powers[0] = cuda.asm_value("float32", "and.b32 %0, %1, 0x7F800000", size)
                scales[1] = cuda.bind(scales[1] * grid.reciprocal(self._powers[0]))
            grid.store("shared", block.scales + 8 * self._line, scales)
            self._fetch_scales(n - 1)
        return stage, [keys]

    def take_values(self) -> tuple[Expr, list[cuda.Descriptor]]:
        block = self.block
        if not block.space.is_narrow:
            return super().take_values()
        stage, is_used = self.values.wait(self.values.position), self._taken[0] < block.length
        factor = self._powers[1] if self._splits_scale else None
        with block.wide_values.filling(
            self.values[stage], self._threads, is_used, factor
        ) as values:
            return stage, [values]

    def absorb(self, n: Expr, masked: bool, into: Callable[..., None]) -> None:
        heads = self.block.heads
        if heads.key_scale is not None:
            self._scale_scores(0)
        super().absorb(n, masked, into)
        if heads.value_scale is not None:
            self._scale_scores(1)
        if self.block.space.is_narrow:
            self._taken[0], self._powers[1] = self.block.first_key(n) + self._line, self._powers[0]

    @property
    def _splits_scale(self) -> bool:
        return self.block.space.type is DType.F16 and self.block.heads.value_scale is not None

    def _fetch_scales(self, n: Expr) -> None:
        block, op = self.block, self.block.heads.scores
        key = cuda.bind(block.first_key(n) + self._line)
        known = op.batch.at(self.at.batch) | op.m.at(lang.index(0)) | op.n.at(key)
        self._scales.fill(0)
        with cuda.when(lang.all_of([key >= 0, key < block.length])):
            for i, scale in enumerate((block.heads.key_scale, block.heads.value_scale)):
                if scale is not None:
                    self._scales[i] = block.grid.evaluate(scale, known)

    def _scale_scores(self, which: int) -> None:
        """Multiply each column by the scale of its key (0) or of its value (1)."""
        grid = self.block.grid
        for first in range(0, len(self.scores), 4):
            address = self.block.scales + grid.lane % 4 * 16 + first * 16
            pair = grid.load("shared", address, 4, "float32")
            for i in range(4):
                self.scores[first + i] *= pair[i % 2 * 2 + which]
