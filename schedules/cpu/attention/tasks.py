"""Which rows and keys each task of the attention schedule has."""

from math import gcd

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, Var, clamp, index
from tilewright.targets.instructions import MMAS
from tilewright.targets.sizes import ceil_div, round_up

LEAST_TASK_ROWS = 32
"""Fewer would not repay the packing of keys and values."""


class Tasks:
    """A task has a block of rows, and one of `splits` equal runs of their keys, or all if `merged`.

    The rows are the queries of all the heads that share one set of keys, query by query. The loop
    variables are `task`, `block` (of keys) and `strip` (of rows, one register tile high). `span` is
    how many of a block's keys are in use, in whole `grain`s: masked keys at its end cost nothing.
    Where lengths vary, each call cuts its own into even parts, and each task names those `values`.
    """

    def __init__(
        self, op: lang.Attention, lanes: int, c: lang.Config, merged: bool = False
    ) -> None:
        self._op, self._c, self._varies = op, c, bool(op.problem.ranges)
        self.grain = max(lanes, MMAS[c.dot].k_groups * MMAS[c.dot].k_pack)
        names = "task", "block", "strip", "span"
        self.task, self.block, self.strip, self.span = map(lang.variable, names)
        self.values: dict[Var, Expr] = {}

        samples, heads, queries, _ = (op.extents[var] for var in op.at)
        sets, splits = heads // op.group, 1 if merged else c.splits
        self._rows, self._keys = queries * op.group, op.extents[op.j]
        height = self._even_height(samples, sets) if self._varies and c.splits == 1 else c.m_block
        row_blocks = (self._rows + height - 1) // height
        self.count = samples * sets * row_blocks * splits
        self.slots = samples * sets * ceil_div(self._rows, c.m_block) * splits if splits > 1 else 1
        self._height = self._named("height", height)
        row_block, row_blocks = self.task // splits, self._named("row_blocks", row_blocks)
        self._first_row = self._named("first_row", row_block % row_blocks * self._height)
        self._sample = self._named("sample", row_block // row_blocks // sets)
        self._head = self._named("head", row_block // row_blocks % sets * op.group)
        self._key_blocks = ceil_div(ceil_div(self._keys, c.k_block), c.splits)
        self._start = self._end = None
        if self._varies:
            seen = clamp(self._seen_by(self._height - 1), low=0)
            share = self._named("share", round_up(ceil_div(seen, splits), self.grain))
            self._start = self._named("start", self.task % splits * share)
            self._end = self._named("end", self._start + share)

    def rows(self, in_strips: bool = False) -> lang.Axis:
        """A loop over the task's rows, which may run on to the end of a strip."""
        m = lang.Dim("m", self._c.m_block).whole()
        if self._varies:
            m.dim.limit(self.strips() * self._c.rows if in_strips else self._own_rows(), 1)
        return m

    def strips(self) -> Expr:
        return ceil_div(self._own_rows(), self._c.rows)

    def blocks(self) -> Expr:
        """How many blocks of keys the task's last row sees."""
        blocks = ceil_div(self._seen(self._height - 1, index(0)), self._c.k_block)
        return blocks if self._varies else clamp(blocks, high=self._key_blocks)

    def span_of(self, last_row: Expr | int) -> dict[Var, Expr]:
        used = clamp(self._seen(index(last_row), self.block), high=self._c.k_block)
        return {self.span: round_up(used, self.grain)}

    def row(self, row_of_strip: Expr) -> Expr:
        """Its position in the task."""
        return self.strip * self._c.rows + row_of_strip

    def has_row(self, row: Expr) -> Expr | None:
        return None if self._varies else self._first_row + row < self._rows

    def query_at(self, row: Expr) -> dict[Var, Expr]:
        """The sample, head and query of a row. Rows past the end repeat the last."""
        row, group = clamp(self._first_row + row, high=self._rows - 1), self._op.group
        at = self._sample, self._head + row % group, row // group
        return dict(zip(self._op.at, at, strict=False))

    def key_at(self, key: Expr) -> dict[Var, Expr]:
        """The position of one of the block's keys, which is the same for all the task's rows."""
        op = self._op
        return {op.at[0]: self._sample, op.at[1]: self._head, op.j: self._first(self.block) + key}

    def has_key(self, key: Expr) -> Expr | None:
        """None if the keys end with a whole grain, so that `span` never passes them."""
        return self._first(self.block) + key < self._keys if self._keys % self.grain else None

    def _named(self, name: str, value: Expr | int) -> Expr:
        if not self._varies or isinstance(value, int):
            return index(value)
        # Without `let`, TVM would expand each name wherever it is used, in exponential time.
        self.values[var := lang.variable(name)] = lang.let(index(value), lambda named: named)
        return var

    def _even_height(self, samples: int, sets: int) -> Expr | int:
        """The rows in a task: fewer than `m_block` if that evens out the threads' shares."""
        c, rows = self._c, index(self._rows)
        if c.m_block == c.rows:
            return int(c.m_block)
        plenty = 8 * c.threads // clamp(index(samples * sets), low=1)
        for_threads = clamp(plenty, 1, c.threads // gcd(sets, c.threads))
        blocks = clamp(ceil_div(rows, LEAST_TASK_ROWS), 1, for_threads)
        blocks = clamp(blocks, low=ceil_div(rows, c.m_block))
        return clamp(round_up((rows + blocks - 1) // blocks, c.rows), c.rows, c.m_block)

    def _own_rows(self) -> Expr:
        return clamp(self._rows - self._first_row, high=self._height)

    def _first(self, block: Expr) -> Expr:
        """A block's first key."""
        if self._start is not None:
            return self._start + block * self._c.k_block
        return (self.task % self._c.splits * self._key_blocks + block) * self._c.k_block

    def _seen_by(self, row: Expr) -> Expr:
        return lang.substitute(self._op.keys_seen(), self.query_at(row))

    def _seen(self, row: Expr, block: Expr) -> Expr:
        """How many of the task's keys a row sees, from the start of a block on."""
        return clamp(clamp(self._seen_by(row), high=self._end) - self._first(block), low=0)
