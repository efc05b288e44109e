"""Which tiles of queries a block of threads takes, which keys they see, and how both arrive."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, cuda
from tilewright.problems.sizes import Size
from tilewright.schedules.cuda.attention.logits import Logits
from tilewright.schedules.cuda.attention.masks import BlockLists
from tilewright.schedules.cuda.attention.space import CudaAttentionSpace
from tilewright.targets.cuda.hardware import SLAB
from tilewright.targets.sizes import ceil_div


class Tiles(cuda.TmaPipeline):
    """The pipeline of one operand, with each thread's `position` in it."""

    def __init__(
        self, grid: cuda.Grid, tiles: dict[cuda.Operand, int], stages: int, consumers: int
    ) -> None:
        super().__init__(grid, tiles, stages, consumers)
        self.position = self.state()


class Block:
    """Which tiles of queries a block takes, and which keys they see."""

    def __init__(
        self, loops: cuda.Loops, heads: cuda.Heads, space: CudaAttentionSpace, c: lang.Config
    ) -> None:
        self.heads, self.space, self.c, self.rows = heads, space, c, c.warpgroups * SLAB
        self.height, causal = (
            ceil_div(heads.scores.m.size, self.rows),
            heads.causal_offset is not None,
        )
        self.lists = heads.mask and BlockLists(loops, heads, self.rows, c.columns, spare=c.split)
        self._moves_back = heads.length is not None and not space.by_token
        self.is_ragged = causal or heads.length is not None or heads.mask is not None
        keys = heads.scores.n.size
        varies = space.by_token or isinstance(keys, Size)
        self._has_tail = varies or keys % c.columns != 0
        self.is_whole = not (self._has_tail or self._moves_back)
        self.has_fixed_tail = self._has_tail and not (varies or self.is_ragged)
        # Under a causal mask, a long tile and a short one make an item, so that all take as long.
        self.pairs = causal and space.tiles(c) > 2 * space.machine.threads
        self.items = heads.scores.batch.size * ceil_div(self.height, 1 + self.pairs)

    def prepare(self, grid: cuda.Grid, columns: int) -> cuda.Epilogue:
        """Take any shared memory besides the pipelines', such as the epilogue's."""
        warps = 4 * self.c.warpgroups
        epilogue = cuda.Epilogue(
            grid, self.heads.output, columns, warps, self.space.buffers(self.c)
        )
        self._queue = None
        if self.lists and grid.persistent:
            self._queue = cuda.TileQueue(grid, self.lists.counter(grid))
        return epilogue

    @contextmanager
    def each_tile(self, is_producer: bool = False) -> Iterator[cuda.TileOrigin]:
        """This block's tiles; of each head's, the last and so the longest comes first."""
        split, per_head = self.c.split, ceil_div(self.height, 1 + self.pairs)
        clusters = self.grid.launched() // split
        with (
            self._queue.each(self.items, is_producer)
            if self._queue
            else cuda.loop(self.grid.block // split, self.items, clusters)
        ) as item:
            head, nth = (cuda.bind(lang.cast(x, "int32")) for x in self._place(item, per_head))
            last = self.height - 1 - nth
            with (
                cuda.loop(0, 1 + lang.cast(nth < last, "int32"))
                if self.pairs
                else nullcontext(0) as second
            ):
                tile = cuda.select(second > 0, nth, last) if self.pairs else last
                yield cuda.TileOrigin(head, cuda.bind(tile * self.rows), 0)

    def _place(self, item: Expr, per_head: Expr) -> tuple[Expr, Expr]:
        """An item's head, and its number there. The last few heads go together, all their long
        tiles first, so that a queue ends with short ones."""
        head, nth = item // per_head, item % per_head
        if not self._queue:
            return head, nth
        together, heads = self.space.last_heads(self.c), self.heads.scores.batch.size
        rest = cuda.bind(item - lang.cast((heads - together) * per_head, "int32"))
        is_last = lang.all_of([rest >= 0, lang.cast(heads, "int32") >= together])
        return (
            cuda.select(is_last, heads - together + rest % together, head),
            cuda.select(is_last, rest // together, nth),
        )

    def read_scalars(self, grid: cuda.Grid) -> None:
        """What is the same for all tiles."""
        self.grid, heads, evaluate = grid, self.heads, grid.evaluate
        grid.await_inputs()
        if not self.space.by_token:
            self.read_length({})
        self.logits = Logits(grid, heads)
        self.keep = None if heads.keep is None else evaluate.with_scalars(heads.keep)

    def read_length(self, known: Mapping[Expr, Expr]) -> None:
        """How many keys there are, and the causal offset."""

        def number(value: Expr) -> Expr:
            return lang.cast(self.grid.evaluate(value, known), "int32")

        offset, length = self.heads.causal_offset, self.heads.length
        self.causal_offset = None if offset is None else cuda.bind(number(offset))
        self.length = lang.cast(self.heads.scores.n.size, "int32")
        if length is not None:
            self.length = cuda.bind(cuda.greatest(number(length), 0))

    def key_blocks(self, at: cuda.TileOrigin) -> tuple[Expr, Expr, Expr]:
        """The blocks of keys for a tile: the first, the first at an edge, and one past the last."""
        keys, split = self.c.columns, self.c.split
        whole, end = self.length // keys, -(-self.length // keys)
        if self.lists:
            whole, end = self.lists.open(self.grid, at)
        if self.causal_offset is not None:
            least, most = self.heads.positions(at.row, self.rows)
            whole = cuda.least(whole, (least + self.causal_offset + 1) // keys)
            end = cuda.least((most + self.causal_offset) // keys + 1, end)
        part, end = self.grid.block % split, cuda.greatest(end, split)
        first, end = cuda.bind(part * end // split), cuda.bind((part + 1) * end // split)
        return first, cuda.bind(cuda.least(cuda.greatest(whole, first), end - 1)), end

    def first_key(self, n: Expr) -> Expr:
        """What lies past a given length may be NaN, so the last block moves back to end there.
        By token, such values are cleared instead."""
        first = self.lists.first_key(n) if self.lists else n * self.c.columns
        if not self._moves_back:
            return first
        return cuda.bind(cuda.least(first, self.length - self.c.columns))

    def mask(self, seen: cuda.FragmentMask, n: Expr) -> None:
        """Keep the scores of block `n` to which each row attends, and those of a fixed tail."""
        heads, keys, offset = self.heads, self.c.columns, self.causal_offset
        if heads.mask:
            seen.keep_where(heads.mask.condition)
        if self._moves_back:
            seen.keep_from(lambda _: n * keys)
        elif self._has_tail and not self.has_fixed_tail:
            seen.keep_before(lambda _: self.length)
        if offset is not None:
            seen.keep_before(lambda row: heads.position(row) + offset + 1)
