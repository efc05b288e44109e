"""The online softmax of one query, in a thread that sees some of its keys at each step."""

from collections.abc import Sequence
from functools import reduce
from math import e, inf, log2
from operator import add

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, gpu


class Logits:
    """What the declaration makes of the scores at a `batch` index, with its masks."""

    def __init__(self, grid: gpu.Grid, heads: gpu.Heads, batch: Expr) -> None:
        self._evaluate, self._heads = grid.evaluate, heads
        self._batch = {var: gpu.bind(i) for var, i in heads.scores.batch.at(batch).items()}
        self._logit = grid.evaluate.with_scalars(heads.scores.epilogue)
        self._keys, self._offset = (
            None if x is None else gpu.bind(lang.cast(grid.evaluate(x, self._batch), "int32"))
            for x in (heads.length, heads.causal_offset)
        )
        every = lang.cast(heads.scores.n.size, "int32")
        self._keys = every if self._keys is None else gpu.bind(gpu.least(self._keys, every))

    def steps(self, first: Expr, rows: int, keys: int) -> Expr:
        """How many steps of so many `keys` hold all that any of some rows sees."""
        seen = self._keys
        if self._offset is not None:
            seen = gpu.least(seen, self._heads.positions(first, rows)[1] + self._offset + 1)
        return gpu.bind(gpu.ceil_div(gpu.greatest(seen, 0), keys))

    def of(self, score: Expr, row: Expr, key: Expr) -> Expr:
        """Minus infinity, for a key that is hidden or past the end."""
        heads, known = self._heads, self._known(row, key)
        earlier = None if self._offset is None else key <= heads.position(row) + self._offset
        allowed = self._evaluate(heads.mask.condition, known) if heads.mask else None
        logit = self._evaluate(self._logit, known | {heads.scores.total: score})
        seen = lang.all_of([key < self._keys, earlier, allowed])
        return gpu.bind(gpu.select(seen, logit, lang.cast(-inf, "float32")))

    def kept(self, power: Expr, row: Expr, key: Expr) -> Expr:
        """A probability after any dropout."""
        keep = self._heads.keep
        return power if keep is None else power * self._evaluate(keep, self._known(row, key))

    def _known(self, row: Expr, key: Expr) -> dict[Expr, Expr]:
        rows, keys = self._heads.scores.m, self._heads.scores.n
        at = rows.at(gpu.least(row, rows.size - 1)) | keys.at(gpu.least(key, keys.size - 1))
        return self._batch | at


class Softmax:
    """A row's greatest logit so far, and the `total` of this thread's powers relative to that."""

    def __init__(self, grid: gpu.Grid) -> None:
        self._grid = grid
        self._max, self.total = gpu.Registers(1, fill=-inf), gpu.Registers(1, fill=0)

    def absorb(self, logits: Sequence[Expr], step_max: Expr) -> tuple[list[Expr], Expr]:
        """The powers of some logits, and the factor by which earlier sums must be rescaled."""
        row_max = gpu.bind(gpu.greatest(self._max[0], step_max))
        hidden = row_max == lang.cast(-inf, "float32")
        base = gpu.bind(gpu.select(hidden, lang.cast(0, "float32"), row_max))
        rescale, *powers = (
            gpu.bind(self._grid.exp2((x - base) * log2(e))) for x in (self._max[0], *logits)
        )
        self._max[0], self.total[0] = row_max, reduce(add, powers, self.total[0] * rescale)
        return powers, rescale

    def share(self, total: Expr) -> Expr:
        """What normalizes the sums, given the row's total. A row that sees no key gets zeros."""
        total = gpu.bind(total)
        return gpu.bind(gpu.select(total == 0, total, self._grid.reciprocal(total)))
