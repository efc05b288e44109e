"""The named steps of a contraction's schedule."""

from itertools import product

from tvm import ir, tirx

from tilewright.dsl.cpu.dims import Axis
from tilewright.dsl.cpu.gemm.tiles import Tiles
from tilewright.dsl.cpu.intrinsics.amx import TileGrid
from tilewright.dsl.cpu.intrinsics.vector import vector_dot
from tilewright.dsl.cpu.memory import LINE
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stage
from tilewright.dsl.expr import Expr, find, index, operations_in, substitute
from tilewright.targets.sizes import ceil_div, round_up

LIGHT_EPILOGUE = 12
"""The most operations that are worth repeating for every register of a tile."""


def _vectorize_row(p: Plan, t: Tiles, stage: Stage) -> None:
    p.unroll(stage, t.v)
    p.vectorize(stage, t.lane, t.frame.lanes)


def load_operands(p: Plan, t: Tiles) -> None:
    """Load a step's weights once for all the rows of the tile, and a row's word for all vectors.

    for u:
        wei[v] = ...
        for r:
            src = ...
            part[r, v] += src . wei[v]
    """
    if t.src and t.wei:
        p.compute_at(t.wei, t.part, t.u)
        p.compute_at(t.src, t.part, t.r)
        p.keep_in_registers(t.src, t.wei)
        _vectorize_row(p, t, t.wei)


def stage_src(p: Plan, t: Tiles, at: Axis) -> None:
    """Copy the rows that one step of `at` reads, if they are copied, and add up a task's rows."""
    if t.src_copy and t.src_copy.axes[-1] is t.r:  # src lies along its rows, and is read that way
        p.compute_at(t.src_copy, t.part, at)
        if at is not t.mt:
            p.reorder(t.src_copy, *t.steps, t.mt)
        p.vectorize(t.src_copy, t.r, t.frame.lanes)
    elif t.src_copy and t.src_turned and t.s in t.src_copy.axes:
        p.compute_at(t.src_copy, t.part, at)
        t.src_turned.place(p, t.src_copy, t.s)
        p.vectorize(t.src_copy, t.k, t.frame.lanes)
    elif t.src_copy:
        per_line = LINE * 8 // t.frame.mma.a.bits
        p.compute_at(t.src_copy, t.part, at)
        p.storage_align(t.src_copy, (t.row or [t.r])[0], per_line)
        p.vectorize(t.src_copy, t.k, t.frame.lanes * t.frame.mma.k_pack)


def stage_wei(p: Plan, t: Tiles, at: Axis) -> None:
    """Make the panel that one step of `at` reads, if one is kept."""
    if t.wei_panel:
        p.compute_at(t.wei_panel, t.part, at)
        p.unroll(t.wei_panel, t.u, *t.word)
        _vectorize_row(p, t, t.wei_panel)
    if t.turned:
        t.turned.place(p, t.wei_panel or t.part, t.s)


def fuse_epilogue(p: Plan, t: Tiles, *order: Axis) -> None:
    """Walk a block's tiles in this order, and finish each as soon as its sum is complete.

    for outer, inner:                 for ko, outer, inner, g:
        for g: total += part              total += part
        result = f(total)             for outer, inner:           (if there are several ko)
                                          result = f(total)

    A light epilogue on a single tile works straight from the registers. A heavy one would need
    them for itself, so it loops over rows that wait in L1.
    """
    fused = t.ko.extent == 1
    if fused:
        p.reorder(t.result, *order)
    p.compute_at(t.total, t.result, order[-1] if fused else t.no)
    if not fused:
        p.reorder(t.total, *order)
    for stage in (t.spilled, t.part):
        if stage and stage is not t.total:
            p.compute_at(stage, t.total, t.g)
    if t.row_sums:
        p.compute_at(t.row_sums, t.result, t.no)
        p.vectorize(t.row_sums, t.summed)
    if t.row and set(t.row) <= set(t.result.axes):  # Stores to one line then follow each other.
        p.reorder(t.result, *t.row, t.v)
    _vectorize_row(p, t, t.result)
    if t.total is not t.spilled:
        p.unroll(t.total, t.r)
        _vectorize_row(p, t, t.total)
    if fused and not t.spilled and operations_in(t.frame.pattern.epilogue) <= LIGHT_EPILOGUE:
        p.unroll(t.result, t.r)
        p.keep_in_registers(t.total)


def prefetch_weights(p: Plan, t: Tiles, distance: int, next_panel: bool) -> None:
    """Ask for packed weights `distance` bytes ahead, and share out the next panel among tiles."""
    if t.packed is None:
        return
    frame, packed = t.frame, t.packed
    stored, columns = packed.stored(frame.weight_set()), frame.n.index
    word = frame.mma.accumulator.bits // 8
    pass_bytes = t.s.unit // (frame.mma.k_pack * packed.ratio) * packed.width * word

    def ahead(element: Expr, offset: Expr | int) -> Expr:
        *outer, last = element.indices
        return tirx.BufferLoad(element.source, [*outer, last + offset // word])

    if distance:
        lines = [ahead(stored, distance + at) for at in range(0, pass_bytes, LINE)]
        p.prefetch(t.wei_panel or t.part, t.s, lines)
    if next_panel:  # each tile asks for one unbroken share, which memory serves best
        start = {columns: columns + packed.width, frame.k.index: t.ko.var * t.ko.unit}
        tile, tiles = t.mt.var, t.mt.extent
        for line in t.line:
            tile, tiles = line.var * tiles + tile, line.extent * tiles
        share = round_up(ceil_div(pass_bytes, tiles), word)
        passes = (tile * t.g.extent + t.g.var) * t.s.extent + t.s.var
        following = substitute(stored, start)
        lines = [ahead(following, passes * share + at) for at in range(0, share, LINE)]
        p.prefetch(t.part, t.s, lines, level=2)


def prefetch_next_block(p: Plan, t: Tiles) -> None:
    """While the tiles use a gathered panel, they ask for the one a block further down the depth."""
    frame, type = t.frame, t.frame.b.factor.type
    if t.packed or type is None:
        return
    per_line = LINE * 8 // type.bits
    across = ceil_div(t.nt.unit, per_line)
    share = ceil_div(t.s.unit * across, t.mt.extent)
    n, k = frame.n.index, frame.k.index
    load, *tables = find(frame.b.element(), ir.TensorLoad)
    if tables:  # an index would be read from past a table's end
        return
    lines = (t.mt.var * share + i for i in range(share))
    places = ({n: n + i % across * per_line, k: k + t.ko.unit + i // across} for i in lines)
    p.prefetch(t.part, t.s, [substitute(load, place) for place in places], level=2)


def prefetch_result(p: Plan, t: Tiles, level: int) -> None:
    """While a tile is summed, ask for the lines that it will be stored to, a few rows a step."""
    if not level or t.ko.extent > 1:
        return
    m, n, stored = t.frame.m.index, t.frame.n.index, t.destination
    step, steps, rows = index(0), 1, t.mt.unit
    for axis in t.steps[:-1]:
        step, steps = step * axis.extent + axis.var, steps * axis.extent
    share, per_line = ceil_div(rows, steps), LINE * 8 // stored.ty.dtype.bits
    first = step * rows // steps
    places = product(range(share), range(0, t.nt.unit, per_line))
    lines = [substitute(stored, {m: m + first + i, n: n + j}) for i, j in places]
    p.prefetch(t.part, t.s, lines, level)


def prefetch_in_place(p: Plan, t: Tiles, ahead: int) -> None:
    """For weights read where they lie: ask for what a step reads, some rows of it ahead."""
    frame, type = t.frame, t.frame.b.factor.type
    if not ahead or type is None:
        return
    n, k, per_line = frame.n.index, frame.k.index, LINE * 8 // type.bits
    if t.turned:
        places = product(range(ahead, ahead + t.nt.unit), range(0, t.s.unit, per_line))
    else:
        places = product(range(0, t.nt.unit, per_line), range(ahead, ahead + t.s.unit))
    load = find(frame.b.element(), ir.TensorLoad)[0]
    p.prefetch(t.part, t.s, [substitute(load, {n: n + i, k: k + j}) for i, j in places])


def multiply_in_registers(p: Plan, t: Tiles, passing: str = "none") -> None:
    """Unroll the tile, and give each of its registers to the dot instruction."""
    p.keep_in_registers(t.part)
    p.unroll(t.part, t.u, t.r, t.v)
    if t.spilled is None:
        p.tensorize(t.part, t.lane, vector_dot(t.frame.mma, t.frame.lanes))
        return
    grid = TileGrid(t.frame.mma, t.r.extent, t.v.extent, passing)
    p.unroll(t.spilled, t.r, t.v)
    p.tensorize(t.part, t.row[0], grid.multiply, start=grid.zero)
    p.tensorize(t.spilled, t.row[0], grid.store)
