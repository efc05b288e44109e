"""Attention a block of keys at a time, with the softmax taken online.

A task has a block of rows, these being the queries of all the heads that share one set of keys,
query by query. It carries each row's `peaks` (the greatest logit so far), `totals` and `sums`
(both relative to that peak) from one block of keys to the next. A strip, one register tile high,
keeps its logits and their powers in L1.
"""

from dataclasses import dataclass
from math import inf

from tvm import te, tirx

from tilewright.dsl.cpu.contraction.steps import TiledContraction
from tilewright.dsl.cpu.dims import Axis, Dim
from tilewright.dsl.cpu.loops import Loops
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stages
from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Tensor,
    Var,
    all_of,
    as_read,
    called,
    guarded,
    index,
    read,
    simplify,
    substitute,
)
from tilewright.dsl.patterns.attention import Attention
from tilewright.dsl.patterns.contraction import Axes, Contraction, Factor
from tilewright.problems.dtypes import DType
from tilewright.problems.places import PER_THREAD, SHARED
from tilewright.problems.tensor import TensorSpec
from tilewright.targets.instructions import BF16, Mma
from tilewright.targets.sizes import ceil_div, round_up


@dataclass(frozen=True)
class Blocks:
    """Rows in a strip and in a task; keys in a block; and how many tasks share a row's keys."""

    strip: int
    rows: int
    keys: int
    splits: int


class Online:
    """The loop variables are `task`, `block` and `strip`. `span` is how many of a block's keys are
    in use, rounded up to whole vectors: masked keys at its end cost nothing.
    """

    def __init__(self, loops: Loops, dot: Mma, sizes: Blocks) -> None:
        declaration, lanes, self.loops = loops.declaration, loops.target.lanes, loops
        problem = declaration.problem
        op, self.memory = Attention.of(declaration), loops.memory
        self.op = op.unscaled() if dot.a == BF16 else op
        self.dot, self.lanes, self.sizes = dot, lanes, sizes
        samples, heads, queries, self._width = problem.outputs["dst"].shape
        _, self._sets, self._depth, self._keys = problem.inputs["key"].shape
        self._group = heads // self._sets
        self._rows = queries * self._group
        self._row_blocks = ceil_div(self._rows, sizes.rows)
        self._grain = max(lanes, dot.k_groups * dot.k_pack)
        self._blocks = ceil_div(ceil_div(self._keys, sizes.keys), sizes.splits)
        self.tasks = samples * self._sets * self._row_blocks * sizes.splits
        names = ("task", "block", "strip", "span")
        self.task, self.block, self.strip, self.span = (tirx.Var(n, INDEX) for n in names)

        operand, pad = DType.BF16 if dot.a == BF16 else DType.F32, 2 * lanes
        self._operand = operand
        self.queries = self._keep("queries", (sizes.rows, self._depth), operand)
        self.logits = self._keep("logits", (sizes.strip, sizes.keys + pad))
        self.powers = self._keep("powers", (sizes.strip, sizes.keys + pad), operand)
        self.losses = self._keep("losses", (sizes.strip,))
        # Tasks that share a row's keys leave their state for a second phase to merge.
        state = (self.tasks if sizes.splits > 1 else 1, round_up(sizes.rows, lanes))
        base = SHARED if sizes.splits > 1 else PER_THREAD
        self.peaks = self._keep("peaks", state, base=base)
        self.totals = self._keep("totals", state, base=base)
        self.sums = self._keep("sums", (*state, self._width), base=base)
        self._slot = self.task if sizes.splits > 1 else index(0)

    def strips(self) -> Expr:
        left = self._rows - self._first_row(self.task // self.sizes.splits)
        return ceil_div(tirx.min(left, self.sizes.rows), self.sizes.strip)

    def blocks(self) -> Expr:
        """How many blocks of keys the task's last row sees."""
        seen = self._seen(index(self.sizes.rows - 1)) - self._first_key(index(0))
        return tirx.min(ceil_div(tirx.max(seen, 0), self.sizes.keys), self._blocks)

    def span_of(self, last_row: Expr | int) -> dict[Var, Expr]:
        seen = self._seen(index(last_row)) - self._first_key(self.block)
        used = tirx.min(tirx.max(seen, 0), self.sizes.keys)
        return {self.span: round_up(used, self._grain)}

    def start(self) -> Plan:
        """Gather the task's queries as operands, and clear its state."""
        nest, rows = Stages(self.memory), Dim("m", self.sizes.rows).whole()
        depth, width = Dim("d", self._depth).whole(), Dim("e", self._width).whole()
        m, zero = rows.var, tirx.const(0, "float32")
        query = substitute(self.op.query, self._at(m) | {self.op.d: depth.var})
        stores = [
            ("queries", [rows, depth], [m, depth.var], query),
            ("peaks", [rows], [self._slot, m], tirx.const(-inf, "float32")),
            ("totals", [rows], [self._slot, m], zero),
            ("sums", [rows, width], [self._slot, m, width.var], zero),
        ]
        for name, axes, at, value in stores:
            nest.output(f"start_{name}", axes, self.memory.store(name, at, value))
        return _vectorized(nest)

    def scores(self) -> TiledContraction:
        """logits = the strip's queries x the block's keys, masked."""
        m, n, total = *(tirx.Var(name, INDEX) for name in "mn"), self.op.score
        at = self._at(self._in_task(m)) | {self.op.j: self._first_key(self.block) + n}
        query = Factor(read(self.queries, self._in_task(m), self.op.d), self._operand)
        key = self._factor(self.op.key, at)
        logit = guarded(
            self._exists(at), substitute(self.op.logit, at), tirx.const(-inf, "float32")
        )
        axes = (
            Axes({m: self.sizes.strip}),
            Axes({n: self.sizes.keys}),
            Axes({self.op.d: self._depth}),
        )
        frame = self._frame("logits", [m, n], axes, query, key, total, logit)
        frame.n.limit(self.span, self._grain)
        return frame

    def softmax(self) -> Plan:
        """Raise the strip's peaks, take the powers under them, and bring the totals up to date."""
        nest, store = Stages(self.memory), self.memory.store
        rows, keys = Dim("m", self.sizes.strip).whole(), Dim("j", self.sizes.keys).whole()
        keys.dim.limit(self.span, self._grain)
        m, state = rows.var, [self._slot, self._in_task(rows.var)]
        logit, old = read(self.logits, m, keys.var), read(self.peaks, *state)
        top = nest.reduction("top", [rows, keys], [keys], logit, tirx.Max)
        peak = nest.stage("peak", [rows], tirx.Max(top(), old))
        nest.output(
            "power", [rows, keys], store("logits", [m, keys.var], self.op.power(logit, peak()))
        )
        added = nest.reduction("added", [rows, keys], [keys], logit)
        if self._operand is not DType.F32:
            nest.output("round", [rows, keys], store("powers", [m, keys.var], logit))
        nest.output("lose", [rows], store("losses", [m], self.op.power(old, peak())))
        total = read(self.totals, *state) * read(self.losses, m) + added()
        nest.output("add", [rows], store("totals", state, total))
        nest.output("rise", [rows], store("peaks", state, peak()))
        return _vectorized(nest, {keys: 2 * self.lanes})

    def weighted(self) -> TiledContraction:
        """sums = what is left of the sums + the strip's powers x the block's values."""
        m, k, total = *(tirx.Var(name, INDEX) for name in "mk"), tirx.Var("sum", "float32")
        e = self.op.at[3]
        at = self._at(index(0)) | {self.op.j: self._first_key(self.block) + k}
        source = self.logits if self._operand is DType.F32 else self.powers
        power = Factor(read(source, m, k), self._operand)
        value = self._factor(self.op.value, at)
        place = [self._slot, self._in_task(m), e]
        updated = read(self.sums, *place) * read(self.losses, m) + total
        axes = Axes({m: self.sizes.strip}), Axes({e: self._width}), Axes({k: self.sizes.keys})
        frame = self._frame("sums", place, axes, power, value, total, updated)
        frame.k.limit(self.span, self._grain)
        return frame

    def finish(self, owner: Expr) -> Plan:
        """Store the results of the block of rows `owner`, merging what its tasks have left."""
        nest, splits = Stages(self.memory), Dim("s", self.sizes.splits).whole()
        rows, width = Dim("m", self.sizes.rows).whole(), Dim("e", self._width).whole()
        state = [index(0) if splits.extent == 1 else owner * splits.extent + splits.var, rows.var]
        sum, total = read(self.sums, *state, width.var), read(self.totals, *state)
        if splits.extent > 1:
            own = read(self.peaks, *state)
            peak = nest.reduction("peak", [splits, rows], [splits], own, tirx.Max)
            loss = nest.stage("loss", [splits, rows], self.op.power(own, peak()))
            total = nest.reduction("total", [splits, rows], [splits], total * loss())()
            sum = nest.reduction("sum", [splits, rows, width], [splits], sum * loss())()
        at = self._at(rows.var, owner) | {self.op.at[3]: width.var}
        value = substitute(substitute(self.op.result, at), {self.op.sum: sum, self.op.total: total})
        store = self.memory.store("dst", [at[var] for var in self.op.at], value)
        nest.output("result", [rows, width], store, self._first_row(owner) + rows.var < self._rows)
        return _vectorized(nest)

    def _keep(
        self, name: str, shape: tuple[int, ...], type: DType = DType.F32, base: str = PER_THREAD
    ) -> Tensor:
        self.memory.keep(name, TensorSpec.plain(shape, type), base)
        return te.placeholder([index(size) for size in shape], "float32", name)

    def _frame(
        self,
        output: str,
        at: list[Expr],
        axes: tuple[Axes, Axes, Axes],
        left: Factor,
        right: Factor,
        total: Var,
        epilogue: Expr,
    ) -> TiledContraction:
        problem = self.memory.problem
        op = Contraction(problem, output, at, Axes({}), *axes, left, right, total, epilogue)
        return self.loops.contraction(self.dot, op)

    def _in_task(self, row_of_strip: Expr) -> Expr:
        return self.strip * self.sizes.strip + row_of_strip

    def _first_row(self, owner: Expr) -> Expr:
        return owner % self._row_blocks * self.sizes.rows

    def _first_key(self, block: Expr) -> Expr:
        return (self.task % self.sizes.splits * self._blocks + block) * self.sizes.keys

    def _at(self, row_of_task: Expr, owner: Expr | None = None) -> dict[Var, Expr]:
        """The sample, head and query of a row. Rows past the end repeat the last."""
        owner = self.task // self.sizes.splits if owner is None else owner
        row, keys = (
            tirx.min(self._first_row(owner) + row_of_task, self._rows - 1),
            owner // self._row_blocks,
        )
        head = keys % self._sets * self._group + row % self._group
        return dict(zip(self.op.at, (keys // self._sets, head, row // self._group), strict=False))

    def _keys_at(self, at: dict[Var, Expr]) -> dict[Var, Expr]:
        """A position for keys and values, which are the same for all of a task's rows."""
        keys = self.task // self.sizes.splits // self._row_blocks
        return at | {self.op.at[1]: keys % self._sets * self._group}

    def _seen(self, row_of_task: Expr) -> Expr:
        return self.memory.resolve(substitute(self.op.keys_seen(), self._at(row_of_task)))

    def _exists(self, at: dict[Var, Expr]) -> Expr | None:
        return at[self.op.j] < self._keys if self._keys % self._grain else None

    def _factor(self, operand: Expr, at: dict[Var, Expr]) -> Factor:
        """The keys or the values, which are zero past their end."""
        value, inside = substitute(operand, self._keys_at(at)), self._exists(at)
        if called(value) == "if_then_else" and getattr(value.args[2], "value", None) == 0:
            inside, value = all_of([inside, value.args[0]]), value.args[1]
        if (found := as_read(value.value if isinstance(value, tirx.Cast) else value)) is None:
            return Factor(value, None, inside=inside)
        tensor, indices = found
        type = self.op.problem.inputs[tensor.name].type
        return Factor(tensor(*map(simplify, indices)), type, inside=inside)


def _vectorized(nest: Stages, lanes: dict[Axis, int] | None = None) -> Plan:
    """Each stage in turn, along its last axis."""
    plan = Plan(nest)
    for stage in nest.stages:
        plan.vectorize(stage, stage.axes[-1], (lanes or {}).get(stage.axes[-1]))
    return plan
