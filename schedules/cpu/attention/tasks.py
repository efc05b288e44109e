"""Which rows and keys each task of the attention schedule has."""

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, Var, clamp, index
from tilewright.schedules.cpu.attention.space import AttentionSpace
from tilewright.targets.instructions import MMAS
from tilewright.targets.sizes import ceil_div, round_up


class Tasks:
    """A task has a block of rows, and one of `splits` equal runs of their blocks of keys.

    The rows are the queries of all the heads that share one set of keys, query by query. The loop
    variables are `task`, `block` (of keys) and `strip` (of rows, one register tile high). `span` is
    how many of a block's keys are in use, in whole `grain`s: masked keys at its end cost nothing.
    """

    def __init__(self, op: lang.Attention, space: AttentionSpace, c: lang.Config) -> None:
        self._op, self._c, self._rows, self._keys = op, c, space.all_rows, space.keys
        self._sets = op.extents[op.at[1]] // op.group
        self._row_blocks = ceil_div(self._rows, c.m_block)
        self._key_blocks = ceil_div(ceil_div(self._keys, c.k_block), c.splits)
        self.count = space.sets * self._row_blocks * c.splits
        self.grain = max(space.lanes, MMAS[c.dot].k_groups * MMAS[c.dot].k_pack)
        names = "task", "block", "strip", "span"
        self.task, self.block, self.strip, self.span = map(lang.variable, names)
        self._row_block = self.task // c.splits

    def strips(self) -> Expr:
        left = self._rows - self._first_row(self._row_block)
        return ceil_div(clamp(left, high=self._c.m_block), self._c.rows)

    def blocks(self) -> Expr:
        """How many blocks of keys the task's last row sees."""
        seen = self._seen(index(self._c.m_block - 1), index(0))
        return clamp(ceil_div(seen, self._c.k_block), high=self._key_blocks)

    def span_of(self, last_row: Expr | int) -> dict[Var, Expr]:
        used = clamp(self._seen(index(last_row), self.block), high=self._c.k_block)
        return {self.span: round_up(used, self.grain)}

    def row(self, row_of_strip: Expr) -> Expr:
        """Its position in the task."""
        return self.strip * self._c.rows + row_of_strip

    def has_row(self, row: Expr, row_block: Expr) -> Expr:
        return self._first_row(row_block) + row < self._rows

    def query_at(self, row: Expr, row_block: Expr | None = None) -> dict[Var, Expr]:
        """The sample, head and query of a row. Rows past the end repeat the last."""
        row_block, group = self._row_block if row_block is None else row_block, self._op.group
        row = clamp(self._first_row(row_block) + row, high=self._rows - 1)
        key_set = row_block // self._row_blocks
        at = key_set // self._sets, key_set % self._sets * group + row % group, row // group
        return dict(zip(self._op.at, at, strict=False))

    def key_at(self, key: Expr) -> dict[Var, Expr]:
        """The position of one of the block's keys, which is the same for all the task's rows."""
        op, key_set = self._op, self._row_block // self._row_blocks
        head, j = key_set % self._sets * op.group, self._first_key(self.block) + key
        return {op.at[0]: key_set // self._sets, op.at[1]: head, op.j: j}

    def has_key(self, key: Expr) -> Expr | None:
        """None if the keys end with a whole grain, so that `span` never passes them."""
        return self._first_key(self.block) + key < self._keys if self._keys % self.grain else None

    def _first_row(self, row_block: Expr) -> Expr:
        return row_block % self._row_blocks * self._c.m_block

    def _first_key(self, block: Expr) -> Expr:
        return (self.task % self._c.splits * self._key_blocks + block) * self._c.k_block

    def _seen(self, row: Expr, block: Expr) -> Expr:
        """How many keys a row sees, from the start of a block on."""
        seen = lang.substitute(self._op.keys_seen(), self.query_at(row))
        return clamp(seen - self._first_key(block), low=0)
