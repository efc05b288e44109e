"""Sparse matmul: an entry multiplies one row of a dense panel, which is a few vectors wide.

Sparse src gathers:                       Sparse wei scatters, with lanes along M:
for each panel of wei, and each row:      for each panel of rows:
    for each entry q of the row:              for each k, and each entry q of wei[k]:
        total += data[q] * wei[column[q]]         totals[column[q]] += data[q] * src[:, k]
    result = epilogue(total)                  result = epilogue(totals)
"""

from dataclasses import replace

from tvm import te, tirx

from tilewright.dsl.cpu.dims import Dim
from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.program import CpuProgram
from tilewright.dsl.cpu.regions import Loop
from tilewright.dsl.cpu.stages import Stages
from tilewright.dsl.cpu.stream.passes import STORED_TYPES
from tilewright.dsl.cpu.stream.sweep import Job, VectorConfig, sweeps
from tilewright.dsl.cpu.stream.walk import variables_for
from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Tensor,
    Var,
    called,
    element,
    guarded,
    index,
    inline,
    is_reduction,
    map_reads,
    reads_in,
    shape_of,
    substitute,
    type_of,
    variables,
)
from tilewright.dsl.expr.declaration import Declaration, value_type
from tilewright.dsl.expr.reductions import extents_of, reducer_of
from tilewright.dsl.patterns.matching import require, same
from tilewright.problems.places import PACKED, PER_THREAD, SHARED
from tilewright.problems.tensor import Layout, TensorSpec
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.sparse.space import SparseSpace
from tilewright.targets.sizes import ceil_div


def schedule(declaration: Declaration, space: SparseSpace, c: Config) -> CpuProgram:
    s = _Sum(declaration, space, c.vectors * space.machine.target.lanes)
    pace = VectorConfig(c.threads, s.lanes)
    run = [plan for table in s.tables for plan in sweeps(s.memory, [s.table(table)], pace)]
    pack = []
    if space.problem.constants:
        pack = sweeps(s.memory, [s.panels()], pace)
    loop = s.gather() if space.gathers else s.scatter()
    return CpuProgram(
        space.machine.target, s.memory, "vector", [*run, replace(loop, threads=c.threads)], pack
    )


def _guard(term: Expr, test: type) -> tuple[Expr, Expr]:
    """The condition without which a term is zero, and its value otherwise."""
    guards = called(term) == "if_then_else" and getattr(term.args[2], "value", None) == 0
    require(guards and isinstance(term.args[0], test), "only entries add to the sum")
    return term.args[0], term.args[1]


class _Sum:
    """The declaration's sum, whose `term` counts for the first `length` steps of its last axis."""

    def __init__(self, declaration: Declaration, space: SparseSpace, width: int) -> None:
        self.memory, self.width = Memory(declaration.problem), width
        self.lanes, self.extent = space.machine.target.lanes, space.length
        tensors = declaration.tensors()
        self.tables = [tensor for tensor in tensors if tensor.name.startswith("starts")]
        self.output, total = declaration.outputs["dst"], next(filter(is_reduction, tensors))
        self.at = [tirx.Var(name, INDEX) for name in "ij"]
        reduction = element(total, self.at)
        sums = [t(*at) for t, at in reads_in(inline(self.output(*self.at))) if is_reduction(t)]
        own = all(same(each, total(*self.at), {}) for each in sums)
        require(own and reducer_of(reduction) is tirx.Add, "a result reads only its own sum")
        self.over = extents_of(reduction)
        exists, self.term = _guard(inline(reduction.source[0], lambda t: t in self.tables), tirx.LT)
        *_, (entry, most) = self.over.items()
        whole = exists.a.same_as(entry) and most == space.sparse.matrix.shape[1]
        require(whole, "the sum runs over all the entries of a row")
        self.length = exists.b

    def table(self, starts: Tensor) -> Job:
        extents = variables_for(shape := shape_of(starts))
        self.memory.keep(starts.name, TensorSpec.plain(shape, STORED_TYPES["int32"]), SHARED)
        value = self.memory.resolve(element(starts, list(extents)))
        return Job(starts.name, list(extents), value, extents)

    def panels(self) -> Job:
        """Decoded weights in which each panel is one run of memory. The term then reads that."""
        spec = self.memory.specs["wei"]
        layout = Layout.dense(spec.shape, (1, 0), ((1, self.width),))
        type = value_type(spec.type)
        self.memory.keep("panels", TensorSpec(spec.shape, STORED_TYPES[type], layout), PACKED)
        plain, copy = (
            te.placeholder(list(map(index, spec.shape)), type, n) for n in ("wei", "panels")
        )
        self.term = map_reads(self.term, lambda t, at: copy(*at) if t.name == "wei" else None)
        extents = variables_for(spec.shape)
        return Job("panels", list(extents), plain(*extents), extents)

    def gather(self) -> Loop:
        """A task is one row of one panel, and a thread's run of them stays in a panel."""
        (i, j), (q,), rows = self.at, self.over, shape_of(self.output)[0]
        task, panel, count = (tirx.Var(name, INDEX) for name in ("task", "panel", "count"))
        nest, across, entries = Stages(self.memory), Dim("j", self.width), Dim("q", self.over[q])
        entries.limit(count, 1)
        whole, v, lane = across.split(tile=self.width, v=self.lanes, lane=1)
        moved = {j: panel * self.width + across.index, q: entries.index}
        inside = moved[j] < self.extent if self.extent % self.width else None
        term = guarded(
            None if "panels" in self.memory.specs else inside, substitute(self.term, moved)
        )
        step = entries.whole()
        total = nest.reduction("total", [whole, step, v, lane], [step], term)
        result = nest.output("result", [whole, v, lane], self._store(total(), moved), inside)
        p = Plan(nest)
        p.compute_at(total, result, whole)
        p.keep_in_registers(total)
        for stage in (total, result):
            p.unroll(stage, v)
            p.vectorize(stage, lane)
        values = {panel: task // rows, i: task % rows, count: self.memory.resolve(self.length)}
        return Loop(task, rows * ceil_div(self.extent, self.width), [p], values)

    def scatter(self) -> Loop:
        (i, j), (k, q), columns = self.at, self.over, shape_of(self.output)[1]
        panel, column = tirx.Var("panel", INDEX), tirx.Var("column", INDEX)
        (chosen, product), type = _guard(self.term, tirx.EQ), type_of(self.term)
        scatters = isinstance(product, tirx.Mul) and chosen.b.same_as(j)
        scatters = scatters and not {i, j} & variables([chosen.a, product.a])
        require(scatters and not {j, q} & variables(product.b), "a term is an entry x src")
        totals = self.memory.reserve("totals", [columns * self.width], type, PER_THREAD)
        factors = self.memory.reserve("factors", [self.width], product.b.ty.dtype, PER_THREAD)
        down = Dim("i", self.width)
        moved, own = {i: panel * self.width + down.index}, down.index
        inside = moved[i] < self.extent if self.extent % self.width else None

        def along_panel(store: Expr, where: Expr | None = None) -> Plan:
            nest, lane = Stages(self.memory), down.whole()
            stage = nest.output("result", [lane], store, where)
            p = Plan(nest)
            p.vectorize(stage, lane)
            return p

        slot, added = j * self.width + own, column * self.width + own
        clear = along_panel(tirx.BufferStore(totals, tirx.const(0, type), [slot]))
        factor = guarded(inside, substitute(product.b, moved))
        load = along_panel(tirx.BufferStore(factors, factor, [own]))
        add = along_panel(
            tirx.BufferStore(totals, totals[added] + product.a * factors[own], [added])
        )
        length = self.memory.resolve(self.length)
        entries = Loop(q, length, [add], {column: self.memory.resolve(chosen.a)})
        body = [
            Loop(j, columns, [clear]),
            Loop(k, self.over[k], [load, entries]),
            Loop(j, columns, [along_panel(self._store(totals[slot], moved), inside)]),
        ]
        return Loop(panel, ceil_div(self.extent, self.width), body)

    def _store(self, total: Expr, moved: dict[Var, Expr]) -> Expr:
        def summed(tensor: Tensor, _: list[Expr]) -> Expr | None:
            return total if is_reduction(tensor) else None

        at = substitute(self.at, moved)
        return self.memory.store("dst", at, map_reads(inline(self.output(*at)), summed))
