"""The online softmax: what a task carries from one block of keys to the next, and its updates."""

from collections.abc import Sequence
from functools import partial
from math import inf

from tilewright.dsl import lang
from tilewright.dsl.lang import Dim, Expr, substitute
from tilewright.problems.dtypes import DType
from tilewright.schedules.cpu.attention.tasks import Tasks
from tilewright.targets.instructions import HALF_TYPES, MMAS, S8, U8, Mma
from tilewright.targets.sizes import round_up


class OnlineSoftmax:
    """Each row has a `row_max` of its logits so far. Its `row_sum` of probabilities, and its `sums`
    of probabilities x values, are relative to that, and take the factor `rescale` when it rises.

    A strip's `logits` and `probabilities` stay in L1. `slot` is the task's own part of the state.
    """

    def __init__(self, loops: lang.Loops, t: Tasks, prefix: str, scores: Mma) -> None:
        op, c = t.op, t.c
        self._loops, self._op, self._t, self._c = loops, op, t, c
        self._head_size, self._width = op.extents[op.d], op.extents[op.at[3]]
        self.type = HALF_TYPES.get(MMAS[c.dot].a, DType.F32)
        self._query_type = {U8: DType.U8, S8: DType.S8}.get(scores.a, self.type)
        self._zero = lang.constant(128, "int32") if scores.a == U8 else None

        def own(
            name: str, shape: Sequence[int], type: DType = DType.F32, shared: bool = False
        ) -> lang.Tensor:
            scope = lang.SHARED if shared else lang.PER_THREAD
            return loops.memory.allocate(prefix + name, shape, type, scope)

        self._factors = [factor for factor in (op.keep, op.value_scale) if factor is not None]
        strip = c.rows, c.k_block + 2 * loops.target.lanes
        self.queries = own("queries", (c.m_block, self._head_size), self._query_type)
        self.logits, rounded = own("logits", strip), own("probabilities", strip, self.type)
        self.probabilities = (
            self.logits if self.type is DType.F32 and not self._factors else rounded
        )
        self.rescale = own("rescale", (c.rows,))
        # Tasks that share a row's keys leave their state for a second parallel region to merge.
        state = partial(own, shared=c.splits > 1)
        self.slot = t.item if c.splits > 1 else lang.index(0)
        rows = t.items if c.splits > 1 else 1, round_up(c.m_block, loops.target.lanes)
        self.row_max, self.row_sum = state("row_max", rows), state("row_sum", rows)
        self.sums = state("sums", (*rows, self._width))

    def query(self, row: Expr) -> lang.Factor:
        """One of the task's queries, as an operand."""
        return lang.Factor(self.queries(row, self._op.d), self._query_type, self._zero)

    def start(self) -> None:
        """Gather the task's queries as operands, and clear its state."""
        m, d = self._t.rows(in_strips=True), Dim("d", self._head_size).whole()
        e, row, zero = (
            Dim("e", self._width).whole(),
            [self.slot, m.var],
            lang.constant(0, "float32"),
        )
        query = substitute(self._op.query, self._t.query_at(m.var) | {self._op.d: d.var})
        self._store(
            self.queries, [m, d], [m.var, d.var], query if self._zero is None else query + 128.0
        )
        self._store(self.row_max, [m], row, lang.constant(-inf, "float32"))
        self._store(self.row_sum, [m], row, zero)
        self._store(self.sums, [m, e], [*row, e.var], zero)
        self._vectorize()

    def update(self, start: lang.Index) -> None:
        """Raise the strip's row maxima, and turn its logits from `start` on into probabilities."""
        loops, op, t = self._loops, self._op, self._t
        m, j = Dim("m", self._c.rows).whole(), Dim("j", self._c.k_block).whole()
        j.dim.limit(t.span, t.grain, start)
        row, at = [self.slot, t.row(m.var)], [m.var, key := j.var + start]
        block_max = loops.reduction("block_max", [m, j], [j], self.logits(*at), op.maximum)
        new_max = loops.stage("new_max", [m], op.maximum(block_max(), self.row_max(*row)))
        # Probabilities replace the logits, and are added up before they are rounded.
        self._store(self.logits, [m, j], at, op.flushed_power(self.logits(*at), new_max()))
        block_sum = loops.reduction("block_sum", [m, j], [j], self.logits(*at))
        if self.probabilities is not self.logits:
            weight = self.logits(*at)
            for factor in self._factors:
                here = substitute(factor, t.key_at(key) | t.query_at(t.row(m.var)))
                weight *= here if factor is op.keep else lang.guarded(t.has_key(key), here)
            self._store(self.probabilities, [m, j], at, weight)
        self._store(self.rescale, [m], [m.var], op.flushed_power(self.row_max(*row), new_max()))
        self._store(self.row_sum, [m], row, self.row_sum(*row) * self.rescale(m.var) + block_sum())
        self._store(self.row_max, [m], row, new_max())
        self._vectorize(wide=j)

    def finish(self, t: Tasks) -> None:
        """Store the results of a block of rows, merging the states that its tasks have left."""
        loops, op, s = self._loops, self._op, Dim("s", self._c.splits).whole()
        m, e = t.rows(), Dim("e", self._width).whole()
        row = [self.slot if s.extent == 1 else t.item * s.extent + s.var, m.var]
        sum, total = self.sums(*row, e.var), self.row_sum(*row)
        if s.extent > 1:
            greatest = loops.reduction("greatest", [s, m], [s], self.row_max(*row), op.maximum)
            factor = loops.stage("factor", [s, m], op.power(self.row_max(*row), greatest()))
            total = loops.reduction("total", [s, m], [s], total * factor())()
            sum = loops.reduction("sum", [s, m, e], [s], sum * factor())()
        at = t.query_at(m.var) | {op.at[3]: e.var}
        value = substitute(substitute(op.undivided, at), {op.sum: sum, op.total: total})
        store = loops.memory.store(op.output, substitute(op.place, at), value)
        loops.output("result", [m, e], store, t.has_row(m.var))
        self._vectorize()

    def _store(
        self, to: lang.Tensor, axes: list[lang.Axis], at: Sequence[Expr], value: Expr
    ) -> None:
        self._loops.output(f"store_{to.name}", axes, self._loops.memory.store(to.name, at, value))

    def _vectorize(self, wide: lang.Axis | None = None) -> None:
        """Run the stages in turn, each along its last axis: two vectors at a time along `wide`."""
        stages, p = self._loops.in_order, self._loops.plan()
        for stage in stages:
            last = stage.axes[-1]
            p.vectorize(stage, last, 2 * self._loops.target.lanes if last is wide else None)
