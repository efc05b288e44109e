"""Prefetches in the inner loop of a contraction. Each does nothing where it does not apply."""

from itertools import product
from math import log2

from tvm import ir, tirx

from tilewright.dsl.cpu.contraction.accumulator import Accumulator
from tilewright.dsl.cpu.contraction.packing import PackedB
from tilewright.dsl.cpu.memory import LINE
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.expr import Expr, Load, expect, find, index, substitute
from tilewright.targets.sizes import ceil_div, round_up

PAGE = 4096


def prefetch_panel(p: Plan, acc: Accumulator, ahead: int) -> None:
    """Ask for packed B, `ahead` bytes further along the panel that is being read.

    Over a page, that is the next block of so many bytes, whose pages are asked for in turn. The
    hardware follows each page as a stream of its own, and so keeps more reads of memory in flight.
    """
    if ahead and (packed := acc.b.packed):
        stored, length = packed.stored(acc.op.weight_set()), _pass_bytes(acc, packed)
        distance = _interleaved(stored, length, ahead // PAGE) if ahead > PAGE else ahead
        lines = [_further(stored, distance + at) for at in range(0, length, LINE)]
        p.prefetch(acc.b.panel or acc, acc.tile.kt, lines)


def prefetch_next_panel(p: Plan, acc: Accumulator) -> None:
    """The tiles that share a panel of B fetch the next into L2, each one unbroken part of it.

    That is the panel to the right if B is packed, and otherwise the one a block further down K.
    """
    op, t, packed = acc.op, acc.tile, acc.b.packed
    if packed is None:
        _prefetch_next_block(p, acc)
        return
    start = {op.n.index: op.n.index + packed.width, op.k.index: t.ko.var * t.ko.unit}
    tile, tiles = index(t.mt.var), t.mt.extent
    for line in t.line:
        tile, tiles = line.var * tiles + tile, line.extent * tiles
    share = round_up(ceil_div(_pass_bytes(acc, packed), tiles), op.mma.accumulator.bits // 8)
    passes = (tile * t.g.extent + t.g.var) * t.kt.extent + t.kt.var
    following = expect(substitute(packed.stored(op.weight_set()), start), Load)
    lines = [_further(following, passes * share + at) for at in range(0, share, LINE)]
    p.prefetch(acc, t.kt, lines, level=2)


def prefetch_next_strip(p: Plan, acc: Accumulator) -> None:
    """The tiles that share a strip of A fetch the next into L2, if that lies in one run."""
    op, t = acc.op, acc.tile
    by_strips = t.order.index(t.mt) < t.order.index(t.nt) or 1 in (t.mt.extent, t.nt.extent)
    if not by_strips or op.taps or t.ko.extent > 1 or not op.a.stride(op.m) == op.k.bound > 0:
        return
    start = {op.m.index: op.m.index + t.mt.unit, op.k.index: index(0)}
    following = expect(substitute(op.a.load(), start), Load)
    passes = (t.nt.var * t.g.extent + t.g.var) * t.kt.extent + t.kt.var
    strip, count = t.mt.unit * op.k.bound * op.a.type.bits // 8, t.g.extent * t.kt.extent
    share = round_up(ceil_div(strip, t.nt.extent * count), LINE)
    lines = [_further(following, passes * share + at) for at in range(0, share, LINE)]
    p.prefetch(acc, t.kt, lines, level=2)


def prefetch_rows(p: Plan, acc: Accumulator, ahead: int, evenly: bool = False) -> None:
    """For a B that is read where it lies: ask for what a step reads, so many of its rows ahead.

    `evenly`, the steps over a transposed B take turns to ask for whole rows, each line once.
    """
    op, t, type = acc.op, acc.tile, acc.op.b.factor.type
    if not ahead or type is None or acc.b.packed:
        return
    n, k, per_line = op.n.index, op.k.index, LINE * 8 // type.bits
    load = find(op.b.element(), ir.TensorLoad)[0]
    if acc.b.transposed and evenly:
        rows = ceil_div(t.nt.unit, t.kt.extent)
        lines = product(range(ahead, ahead + rows), range(0, op.k.bound, per_line))
        turns = ({n: n + t.kt.var * rows + i, k: index(j)} for i, j in lines)
        p.prefetch(acc, t.kt, [substitute(load, turn) for turn in turns])
        return
    if acc.b.transposed:
        places = product(range(ahead, ahead + t.nt.unit), range(0, t.kt.unit, per_line))
    else:
        places = product(range(0, t.nt.unit, per_line), range(ahead, ahead + t.kt.unit))
    p.prefetch(acc, t.kt, [substitute(load, {n: n + i, k: k + j}) for i, j in places])


def prefetch_pages(p: Plan, acc: Accumulator, ahead: int) -> None:
    """For a B whose rows lie in scattered pages: touch the start of the run of 16 that is so many
    rows ahead. That loads its address into the TLB, and starts the hardware's prefetcher."""
    op, t, type = acc.op, acc.tile, acc.op.b.factor.type
    if not ahead or type is None or acc.b.packed:
        return
    n, k, per_line = op.n.index, op.k.index, LINE * 8 // type.bits
    if acc.b.transposed:
        loop, places = t.nt, [{n: n + ahead, k: index(i * per_line)} for i in range(4)]
    else:
        loop, places = t.kt, [{k: (k + ahead) // 16 * 16, n: index(i * per_line)} for i in range(2)]
    load = find(op.b.element(), ir.TensorLoad)[0]
    p.prefetch(acc, loop, [substitute(load, place) for place in places], level=2)


def prefetch_result(p: Plan, acc: Accumulator, level: int) -> None:
    """While a tile is summed, fetch the lines that it will be stored to into the cache `level`."""
    op, t, stored = acc.op, acc.tile, acc.destination
    if not level or t.ko.extent > 1 or stored is None:
        return
    m, n, step, steps = op.m.index, op.n.index, index(0), 1
    for axis in t.steps[:-1]:
        step, steps = step * axis.extent + axis.var, steps * axis.extent
    share, per_line = ceil_div(t.mt.unit, steps), LINE * 8 // stored.ty.dtype.bits
    first = step * t.mt.unit // steps
    places = product(range(share), range(0, t.nt.unit, per_line))
    lines = [substitute(stored, {m: m + first + i, n: n + j}) for i, j in places]
    p.prefetch(acc, t.kt, lines, level)


def _prefetch_next_block(p: Plan, acc: Accumulator) -> None:
    op, t, type = acc.op, acc.tile, acc.op.b.factor.type
    if type is None:
        return
    load, *tables = find(op.b.element(), ir.TensorLoad)
    if tables:  # An index would be read from past a table's end.
        return
    n, k, per_line = op.n.index, op.k.index, LINE * 8 // type.bits
    across = ceil_div(t.nt.unit, per_line)
    share = ceil_div(t.kt.unit * across, t.mt.extent)
    lines = (t.mt.var * share + i for i in range(share))
    places = ({n: n + i % across * per_line, k: k + t.ko.unit + i // across} for i in lines)
    p.prefetch(acc, t.kt, [substitute(load, place) for place in places], level=2)


def _interleaved(stored: Load, length: int, streams: int) -> Expr:
    """From a pass of `length` bytes to the one that it asks for, in the next block of streams."""
    run, offset = 1 << max(0, round(log2(PAGE / length))), index(0)
    for at, extent in zip(stored.indices, stored.source.shape, strict=True):
        offset = offset * extent + at
    now = offset * (stored.ty.dtype.bits // 8) // length % (streams * run)
    return (streams * run - now + now % streams * run + now // streams) * length


def _pass_bytes(acc: Accumulator, packed: PackedB) -> int:
    """What one pass of the inner loop reads of a panel."""
    mma = acc.op.mma
    k_groups = acc.tile.kt.unit // (mma.k_pack * packed.ratio)
    return k_groups * packed.width * mma.accumulator.bits // 8


def _further(element: Load, nbytes: Expr | int) -> Expr:
    *outer, last = element.indices
    return tirx.BufferLoad(element.source, [*outer, last + nbytes // (element.ty.dtype.bits // 8)])
