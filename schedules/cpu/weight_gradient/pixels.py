"""The gradient of a layer's weights, rewritten as a plain product.

    rows      the channels of one image
    columns   the taps and channels of the other, whose windows are gathered into panels
    depth     every pixel of every sample

Both images are read across their channels, so one that lies otherwise is first copied.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import prod

from tvm import tirx

from tilewright.dsl.cpu.dims import Dim
from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.partials import Partials
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stages
from tilewright.dsl.cpu.stream.sweep import VectorConfig
from tilewright.dsl.cpu.stream.walk import step_of
from tilewright.dsl.expr import INDEX, Expr, Var, all_of, substitute, variables
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.patterns.contraction import Axes, Contraction, Factor
from tilewright.dsl.patterns.matching import require
from tilewright.schedules.cpu.weight_gradient.copies import ImageCopies, source_of, windows_last
from tilewright.schedules.cpu.weight_gradient.space import Windows
from tilewright.targets.sizes import ceil_div


class PixelSum:
    """`op` is the product, `before` the phases that copy images, and `after` what adds up runs."""

    def __init__(
        self,
        declaration: Declaration,
        memory: Memory,
        windows: Windows,
        splits: int,
        pace: VectorConfig,
    ) -> None:
        self.memory, self.pace = memory, pace
        self.after: list[Plan] = []
        op = Contraction.of(declaration)
        self._extents = {**op.batch.extents, **op.m.extents, **op.n.extents}
        self._pixels = op.k
        left, right = windows_last(op, windows.name)
        copies = ImageCopies(memory, pace)
        if windows.merged:
            left = copies.channels_last(left)
            right = copies.padded(right, {**self._extents, **op.k.extents})
        elif len(op.k.extents) > 1:
            left, right = copies.channels_last(left), copies.channels_last(right)
        self.before = copies.plans
        op = self._by_runs(self._in_roles(replace(op, a=left, b=right)), windows)
        self.op = self._split(op, splits)

    def _in_roles(self, op: Contraction) -> Contraction:
        """Every axis that only the windows depend on is a column, in the order of their memory."""
        in_left, in_right = variables(op.a.quantized), variables(op.b.quantized)
        image, at = source_of(op.b)
        offset = self.memory.offset(image.name, at)
        rows = [var for var in self._extents if var not in in_right]
        columns = [var for var in self._extents if var in in_right and var not in in_left]
        is_image = len(self._pixels.extents) > 1
        if is_image:
            columns.sort(key=lambda var: (op.at.index(var) - len(op.at) + len(at) - 2) % len(op.at))
        else:
            if prod(self._extents[var] for var in rows) > self._pixels.size:  # more to store
                offset = self.memory.offset(op.output, op.at)
            columns.sort(key=lambda var: -step_of(offset, var))
        batch = [var for var in self._extents if var not in {*rows, *columns}]
        roles = [Axes({var: self._extents[var] for var in role}) for role in (batch, rows, columns)]
        return replace(op, batch=roles[0], m=roles[1], n=roles[2])

    def _by_runs(self, op: Contraction, windows: Windows) -> Contraction:
        """Columns in whole vectors of one tap, with the taps of a run of channels side by side."""
        if op.n.size == windows.columns and windows.run == windows.channels:
            return op
        *taps, channel = op.n.extents
        block, run = tirx.Var("block", INDEX), tirx.Var("run", INDEX)
        columns = {tap: self._extents[tap] for tap in taps}
        if windows.merged:
            exists = run < columns.pop(taps[-1]) * windows.channels
            values = {taps[-1]: run // windows.channels, channel: run % windows.channels}
            op = _moved(replace(op, where=exists), values)
        else:
            columns = {block: ceil_div(windows.channels, windows.run), **columns}
            exists = channel < windows.channels if windows.channels % windows.run else None
            right = replace(op.b, inside=all_of([op.b.inside, exists]))
            op = _moved(replace(op, b=right, where=exists), {channel: block * windows.run + run})
        return replace(op, n=Axes(columns | {run: windows.run}))

    def _split(self, op: Contraction, splits: int) -> Contraction:
        part, k, length = tirx.Var("part", INDEX), tirx.Var("k", INDEX), op.k.size // splits
        require(op.k.size % splits == 0, f"the sum falls into {splits} equal runs")
        op = _moved(op, op.k.at(k + part * length if splits > 1 else k))
        op = replace(op, k=Axes({k: length}))
        if splits == 1:
            return op
        axes = {**op.batch.extents, **op.m.extents, **op.n.extents}
        shape = splits, *axes.values()
        partials = Partials(self.memory, shape, op.total)
        threads = self.pace.threads_for(prod(shape))
        self.after = [_stored(self.memory, op, partials.added(*axes), threads)]
        batch = Axes({part: splits, **op.batch.extents})
        return replace(
            op, output=partials.name, at=[part, *axes], batch=batch, epilogue=op.total, where=None
        )


def _moved(op: Contraction, values: Mapping[Var, Expr]) -> Contraction:
    def move(node: Expr | None) -> Expr | None:
        return None if node is None else substitute(node, values)

    left, right = (
        Factor(move(f.quantized), f.type, move(f.zero), move(f.scale), move(f.inside))
        for f in (op.a, op.b)
    )
    at, where, epilogue = list(map(move, op.at)), move(op.where), move(op.epilogue)
    return replace(op, a=left, b=right, at=at, where=where, epilogue=epilogue)


def _stored(memory: Memory, op: Contraction, total: Expr, threads: int) -> Plan:
    """The phase that stores every result, given its sum."""
    outer = Axes({**op.batch.extents, **op.m.extents})
    rows, (vectors,) = Dim("m", outer.size).whole(), Dim("n", op.n.size).split("n", n=8)
    lane = vectors.lanes()
    at = outer.at(rows.var) | op.n.at(vectors.dim.index)
    store, nest = substitute(memory.store(op.output, op.at, op.finish(total)), at), Stages(memory)
    exists = all_of([lane.inside(), None if op.where is None else substitute(op.where, at)])
    result = nest.output("result", [rows, vectors, lane], store, exists)
    plan = Plan(nest)
    plan.parallelize(result, [rows], threads)
    plan.vectorize(result, lane, lane.extent)
    return plan
