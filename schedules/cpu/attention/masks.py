"""Which keys of a block each strip visits under an author's mask, and which of those need it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import inf, lcm

from tilewright.dsl import lang
from tilewright.dsl.lang import Axis, Dim, Expr, Var, substitute
from tilewright.schedules.cpu.attention.tasks import Tasks


class AllKeys:
    """Without such a mask, a strip takes a block's keys from the first, up to its `span`."""

    start: lang.Index = 0
    """The first key that a strip uses."""
    first_panel: lang.Index = 0
    """Where the register tile of logits begins that holds it."""

    def __init__(self, loops: lang.Loops, t: Tasks) -> None:
        self._loops, self._t = loops, t

    def begin_task(self) -> None:
        """Prepare what is the same for all blocks."""

    @contextmanager
    def each_block(self) -> Iterator[None]:
        t = self._t
        with self._loops.repeat(t.block, t.blocks(), t.span_of(t.c.m_block - 1)):
            yield

    def of_strip(self) -> dict[Var, Expr]:
        return self._t.span_of((self._t.strip + 1) * self._t.c.rows - 1)

    def hide(self, logits: lang.Tensor) -> None:
        """Make -inf of the strip's logits that the mask hides."""


class MaskedKeys(AllKeys):
    """A cell is one strip by one `grain` of keys. The mask's extremes give each cell a `state`.

    for each block that any of the task's rows may see:
        find the states of its cells
        for each strip:  take the keys from its first cell in view to its last, and mask the mixed
    """

    def __init__(self, loops: lang.Loops, t: Tasks, mask: lang.BlockMask) -> None:
        super().__init__(loops, t)
        self._mask, self._skipped = mask, lang.variable("skipped")
        self._cells, self._strips = t.c.k_block // t.grain, t.c.m_block // t.c.rows
        panel = lcm(t.c.key_vectors * loops.target.lanes, t.grain)
        self.start = self._skipped * t.grain
        self.first_panel = self._skipped // (panel // t.grain) * panel
        # After those of the strips comes an entry for the whole task.
        sizes = {"rows": [self._strips + 1], "keys": [self._cells]}
        sizes["pairs"] = [self._cells, self._strips]
        self._tables = {
            x.var: self._table(x.var.name, sizes[x.side], lang.type_of(x.var))
            for x in mask.extremes
        }
        self._states = self._table("states", sizes["pairs"])
        self._from_end, self._end = (self._table(n, sizes["rows"]) for n in ("from_end", "end"))

    def begin_task(self) -> None:
        t, whole = self._t, [lang.index(self._strips)]
        for x in self._mask.over("rows"):
            s, m, one = self._each_strip(), Dim("m", t.c.rows).whole(), Dim("one", 1).whole()
            value = substitute(x.value, t.query_at(s.var * t.c.rows + m.var))
            table = self._tables[x.var]
            self._reduce(table, [s.var], [s], [m], value, x.reducer)
            self._reduce(table, whole, [one], [s], table(s.var), x.reducer)

    @contextmanager
    def each_block(self) -> Iterator[None]:
        loops, t, mask, whole = self._loops, self._t, self._mask, lang.index(self._strips)
        with super().each_block():
            for x in mask.over("keys"):
                cell, j = self._each_cell(), Dim("j", t.grain).whole()
                value = self._at_key(x, cell.var * t.grain + j.var, {})
                self._reduce(self._tables[x.var], [cell.var], [cell], [j], value, x.reducer)
            cell, one = self._each_cell(), Dim("one", 1).whole()
            # Nothing is known yet of the conditions on pairs.
            unknown = {x.var: int(x.reducer is t.op.maximum) for x in mask.over("pairs")}
            some = self._of_cell(substitute(mask.some, unknown), cell.var, whole)
            self._find_ends(some, whole, one, cell)
            with loops.repeat(lang.variable("once"), 1, self._view(whole), where=t.span > 0):
                self._find_states()
                for table in (self._end, self._from_end):
                    s = self._each_strip()
                    self._reduce(table, [whole], [one], [s], table(s.var), t.op.maximum)
                with loops.repeat(lang.variable("once"), 1, self._view(whole), where=t.span > 0):
                    yield

    def of_strip(self) -> dict[Var, Expr]:
        return self._view(self._t.strip)

    def hide(self, logits: lang.Tensor) -> None:
        loops, t, step, state = self._loops, self._t, lang.variable("step"), lang.variable("state")
        cell = self._skipped + step
        values = {state: lang.index(self._states(cell, t.strip))}
        with loops.repeat(step, t.span // t.grain - self._skipped, values, where=state < 2):
            m, j = Dim("m", t.c.rows).whole(), Dim("j", t.grain).whole()
            at, hidden = [m.var, key := cell * t.grain + j.var], lang.constant(-inf, "float32")
            seen = substitute(self._mask.condition, t.key_at(key) | t.query_at(t.row(m.var)))
            value = lang.guarded(t.has_key(key), lang.guarded(seen, logits(*at), hidden), hidden)
            stage = loops.output("hide", [m, j], loops.memory.store(logits.name, at, value))
            p = loops.plan()
            p.unroll(stage, m)
            p.vectorize(stage, j)

    def _find_states(self) -> None:
        loops, t = self._loops, self._t
        for x in self._mask.over("pairs"):
            cell, s = self._each_cell(), self._each_strip()
            m, j = Dim("m", t.c.rows).whole(), Dim("j", t.grain).whole()
            row = t.query_at(s.var * t.c.rows + m.var)
            value, at = self._at_key(x, cell.var * t.grain + j.var, row), [cell.var, s.var]
            self._reduce(self._tables[x.var], at, [s, cell], [m, j], value, x.reducer)
        cell, s = self._each_cell(), self._each_strip()
        state = self._of_cell(self._mask.state, cell.var, s.var)
        store = loops.memory.store(self._states.name, [cell.var, s.var], state)
        stage = loops.output("states", [cell, s], store)
        loops.plan().vectorize(stage, s)
        self._find_ends(self._states(cell.var, s.var) > 0, s.var, s, cell)

    def _find_ends(self, some: Expr, strip: Expr, s: Axis, cell: Axis) -> None:
        """How far the cells in view reach from the block's start, and from its end."""
        for table, reach in ((self._end, cell.var + 1), (self._from_end, self._cells - cell.var)):
            term = lang.cast(some, "int32") * lang.cast(reach, "int32")
            self._reduce(table, [strip], [s], [cell], term, self._t.op.maximum, s.extent > 1)

    def _view(self, strip: Expr) -> dict[Var, Expr]:
        t = self._t
        span = lang.clamp(lang.index(self._end(strip)), 0, self._cells) * t.grain
        skipped = lang.clamp(self._cells - lang.index(self._from_end(strip)), 0, self._cells)
        used = t.span_of(t.c.m_block - 1).get(t.used)
        values = {t.span: span, self._skipped: skipped}
        return values if used is None else values | {t.used: lang.clamp(used, high=span)}

    def _of_cell(self, node: Expr, cell: Expr, strip: Expr) -> Expr:
        t, mask = self._t, self._mask
        at = {"rows": [strip], "keys": [cell], "pairs": [cell, strip]}
        known = t.key_at(cell * t.grain)
        known |= {mask.first: known[t.op.j], mask.last: known[t.op.j] + t.grain - 1}
        known |= {x.var: self._tables[x.var](*at[x.side]) for x in mask.extremes}
        return substitute(node, known)

    def _at_key(self, x: lang.Extreme, key: Expr, row: Mapping[Var, Expr]) -> Expr:
        value = substitute(x.value, {**self._t.key_at(key), **row})
        return lang.guarded(self._t.has_key(key), value, x.identity)

    def _each_strip(self) -> Axis:
        strips = Dim("s", self._strips)
        if self._strips > 1:
            strips.limit(self._t.strips(), 1)
        return strips.whole()

    def _each_cell(self) -> Axis:
        cells = Dim("cell", self._cells)
        if self._cells > 1:
            cells.limit(self._t.span // self._t.grain, 1)
        return cells.whole()

    def _table(self, name: str, shape: Sequence[int], type: str = "int32") -> lang.Tensor:
        return self._loops.memory.allocate(f"mask {name}", shape, type, lang.PER_THREAD)

    def _reduce(
        self,
        table: lang.Tensor,
        at: Sequence[Expr],
        kept: list[Axis],
        over: list[Axis],
        term: Expr,
        reducer: lang.Reducer,
        across: bool = False,
    ) -> None:
        """Vectors lie along the last axis that is reduced or, `across`, the last that is kept."""
        loops, axes = self._loops, [*over, *kept] if across else [*kept, *over]
        total = loops.reduction("extreme", axes, over, term, reducer)
        loops.output("store", kept, loops.memory.store(table.name, at, total()))
        loops.plan().vectorize(total, axes[-1])
