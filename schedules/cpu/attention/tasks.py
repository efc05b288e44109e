"""Which rows and keys each task of the attention schedule has."""

from math import gcd

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, Var, clamp, index
from tilewright.targets.instructions import MMAS
from tilewright.targets.sizes import MANY_THREADS, ceil_div, from_both_ends, round_up

LEAST_TASK_ROWS = 32
"""Fewer would not repay the packing of keys and values."""


class Tasks:
    """A task has a block of rows, and one of `splits` equal runs of their keys, or all if `merged`.

    The rows are the queries of all the heads that share one set of keys, query by query. The loop
    variables are `task`, `block` (of keys) and `strip` (of rows, one register tile high). `span` is
    how many of a block's keys are in use, in whole `grain`s: masked keys at its end cost nothing.
    Tasks that share rows have neighbouring numbers, `item`, of which there are `items`.
    """

    def __init__(self, op: lang.Attention, lanes: int, c: lang.Config, merged: bool) -> None:
        self.op, self.c, self.splits = op, c, 1 if merged else c.splits
        self.grain = max(lanes, MMAS[c.dot].k_groups * MMAS[c.dot].k_pack)
        names = "task", "block", "strip", "span"
        self.task, self.block, self.strip, self.span = map(lang.variable, names)
        self.values: dict[Var, Expr] = {}
        self.where: Expr | None = None
        self.streams, self.used = False, lang.variable("used")
        self._samples, heads, queries, _ = (op.extents[var] for var in op.at)
        self._sets, self._keys = heads // op.group, op.extents[op.j]
        self._rows: Expr | int = queries * op.group
        blocks = ceil_div(queries * op.group, c.m_block)
        self.items = self._samples * self._sets * blocks * self.splits
        self._divide(blocks)

    def _divide(self, row_blocks: int) -> None:
        """Set the `count` of tasks, and find each one's sample, set of heads and first row."""
        c, row_block = self.c, self.task // self.splits
        self.count: Expr | int = self.items
        self.item: Expr = self.task
        turn = row_block % row_blocks
        if c.threads >= MANY_THREADS:  # Under a mask, later rows tend to see more keys.
            turn = from_both_ends(turn, row_blocks)
        self._height, self._first_row = index(c.m_block), turn * c.m_block
        self._own = {self.op.at[0]: row_block // row_blocks // self._sets}
        self._set = row_block // row_blocks % self._sets

    def rows(self, in_strips: bool = False) -> lang.Axis:
        """A loop over the task's rows, which may run on to the end of a strip."""
        return lang.Dim("m", self.c.m_block).whole()

    def strips(self) -> Expr:
        return ceil_div(self._own_rows(), self.c.rows)

    def blocks(self) -> Expr:
        """How many blocks of keys the task's last row sees."""
        seen = self._seen(self._height - 1, index(0))
        return clamp(ceil_div(seen, self.c.k_block), high=self._key_blocks())

    def span_of(self, last_row: Expr | int) -> dict[Var, Expr]:
        used = clamp(self._seen(index(last_row), self.block), high=self.c.k_block)
        return {self.span: round_up(used, self.grain)}

    def row(self, row_of_strip: Expr) -> Expr:
        """Its position in the task."""
        return self.strip * self.c.rows + row_of_strip

    def has_row(self, row: Expr) -> Expr | None:
        return self._first_row + row < self._rows

    def query_at(self, row: Expr) -> dict[Var, Expr]:
        """The sample, head and query of a row. Rows past the end repeat the last."""
        row, (_, h, i, _) = clamp(self._first_row + row, high=self._rows - 1), self.op.at
        group = self.op.group
        return self._own | {h: self._set * group + row % group, i: row // group}

    def key_at(self, key: Expr) -> dict[Var, Expr]:
        """The position of one of the block's keys, which is the same for all the task's rows."""
        op = self.op
        return self._own | {op.at[1]: self._set * op.group, op.j: self._first(self.block) + key}

    def has_key(self, key: Expr) -> Expr | None:
        """None if the keys end with a whole grain, so that `span` never passes them."""
        return self._first(self.block) + key < self._keys if self._keys % self.grain else None

    def readable(self, key: Expr) -> Expr:
        """A key of the block that is in memory: this one, if it is in use."""
        return key

    def _own_rows(self) -> Expr:
        return clamp(self._rows - self._first_row, high=self._height)

    def _key_blocks(self) -> int:
        return int(ceil_div(ceil_div(self._keys, self.c.k_block), self.splits))

    def _first(self, block: Expr) -> Expr:
        """A block's first key."""
        return (self.task % self.splits * self._key_blocks() + block) * self.c.k_block

    def _seen_by(self, row: Expr) -> Expr:
        return lang.substitute(self.op.keys_seen(), self.query_at(row))

    def _seen(self, row: Expr, block: Expr) -> Expr:
        """How many of the task's keys a row sees, from the start of a block on."""
        return clamp(self._seen_by(row) - self._first(block), low=0)


class EvenTasks(Tasks):
    """For lengths that only the call knows. It cuts them into even parts, which are dealt to the
    threads in turn. A task names its `values`, and runs `where` it has any rows.

    One that `streams` its keys and values, as a single strip, has no time to test each of them. It
    repeats the last key, and stops at the last value that is `used`.
    """

    def _divide(self, row_blocks: int) -> None:
        c, items = self.c, self._count_items()
        self.streams = c.m_block == c.rows and not MMAS[c.dot].uses_tiles
        self.count, turns = round_up(items, c.threads), ceil_div(items, c.threads)
        item = self._named("dealt", self.task % turns * c.threads + self.task // turns)
        self.item = self._named("item", clamp(item, high=items - 1))
        self._set = self._named("set", self.item // self.splits % self._sets)
        self._own = {}
        self._find_rows(self._named("tile", self.item // (self.splits * self._sets)))
        self._own |= {var: self._named(var.name, self._at(x)) for var, x in self.op.scalars.items()}
        self.where = lang.all_of([item < items, self._first_row < self._rows])
        seen = clamp(self._seen_by(self._height - 1), low=0)
        share = self._named("share", ceil_div(seen, self.splits * self.grain))
        self._start = self._named("start", self.item % self.splits * share) * self.grain
        self._end = self._named("end", clamp(self._start + share * self.grain, high=seen))

    def rows(self, in_strips: bool = False) -> lang.Axis:
        m = super().rows()
        if self.c.m_block > (self.c.rows if in_strips else 1):
            m.dim.limit(self.strips() * self.c.rows if in_strips else self._own_rows(), 1)
        return m

    def blocks(self) -> Expr:
        return ceil_div(clamp(self._end - self._start, low=0), self.c.k_block)

    def span_of(self, last_row: Expr | int) -> dict[Var, Expr]:
        used = clamp(self._seen(index(last_row), self.block), high=self.c.k_block)
        return {self.used: used, self.span: round_up(index(self.used), self.grain)}

    def readable(self, key: Expr) -> Expr:
        is_whole = not self._keys % self.grain and "key_offsets" not in self.op.problem.inputs
        return key if is_whole else clamp(key, high=self._end - self._first(self.block) - 1)

    def has_row(self, row: Expr) -> None:
        return None

    def has_key(self, key: Expr) -> Expr:
        return self._first(self.block) + key < self._end

    def _count_items(self) -> Expr:
        """Rows make more tasks than `m_block` demands if that evens out the threads' shares."""
        c, rows, sets = self.c, index(self._rows), index(self._samples * self._sets)
        blocks = clamp(ceil_div(rows, c.m_block), low=1)
        if c.splits == 1 and c.m_block > c.rows:
            even = c.threads // gcd(self._sets, c.threads)
            most = clamp(8 * c.threads // clamp(sets, low=1), 1, even)
            blocks = clamp(clamp(ceil_div(rows, LEAST_TASK_ROWS), high=most), low=blocks)
        self._blocks = blocks
        return sets * blocks * self.splits

    def _find_rows(self, tile: Expr) -> None:
        blocks = self._named("blocks", self._blocks)
        self._own[self.op.at[0]] = self._named("sample", tile // blocks)
        self._cut(index(0), blocks, tile % blocks)

    def _cut(self, first: Expr, blocks: Expr, block: Expr) -> None:
        """Take one of so many even blocks of the rows from the `first` on."""
        height = round_up((self._rows - first + blocks - 1) // blocks, self.c.rows)
        self._height = self._named("height", height)
        self._first_row = self._named("first_row", first + block * self._height)

    def _named(self, name: str, value: Expr) -> Expr:
        # Without `let`, TVM would expand each name wherever it is used, in exponential time.
        named = lang.variable(name, lang.type_of(value))
        self.values[named] = lang.let(value, lambda same: same)
        return named

    def _at(self, value: Expr) -> Expr:
        return lang.substitute(value, self._own)

    def _first(self, block: Expr) -> Expr:
        return self._start + block * self.c.k_block

    def _seen(self, row: Expr, block: Expr) -> Expr:
        return clamp(clamp(self._seen_by(row), high=self._end) - self._first(block), low=0)


class PackedTasks(EvenTasks):
    """For the sequences of a packed batch that have more than `fewest` rows, and at most `most`.

    `owners` is the table that gives each task its sequence. Without one, each has one task.
    """

    def __init__(
        self, op: lang.Attention, lanes: int, c: lang.Config, fewest: int, most: int | None
    ) -> None:
        assert op.starts is not None
        self._starts, self._step = op.starts, max(1, c.m_block // op.group)
        queries, self._parts = op.extents[op.at[2]], ceil_div(op.group, c.m_block)
        self.owners = None if most else lang.segments(op.starts, queries, self._step, spare=1)
        super().__init__(op, lanes, c, merged=True)
        limit = None if most is None else self._length <= most
        self.where = lang.all_of([self.where, self._length > fewest, limit])

    def _count_items(self) -> Expr:
        tiles = self._samples if self.owners is None else lang.shape(self.owners)[0] * self._parts
        return index(tiles * self._sets)

    def _find_rows(self, tile: Expr) -> None:
        owner = tile if self.owners is None else index(self.owners(tile // self._parts))
        segment = self._own[self.op.at[0]] = self._named("segment", owner)
        first, end = (self._named("query", index(self._starts(segment + n))) for n in (0, 1))
        self._rows, self._length = end * self.op.group, (end - first) * self.op.group
        block = index(0)
        if self.owners is not None:
            block = tile - (first // self._step + segment) * self._parts
        blocks = clamp(ceil_div(self._length, self.c.m_block), low=1)
        self._cut(first * self.op.group, blocks, block)
