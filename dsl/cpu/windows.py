"""Lowering: move each window's loops to where it is computed, and shrink or fold its storage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import tvm_ffi
from tvm import ir, tirx

from tilewright.dsl.cpu.bounds import BoundsInference, Path
from tilewright.dsl.cpu.dims import check
from tilewright.dsl.cpu.memory import LINE, buffer
from tilewright.dsl.cpu.stages import InferredStage, Stages
from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Load,
    Mutator,
    Stmt,
    Store,
    Var,
    expect,
    index,
    sequence,
    substitute,
    variables,
)
from tilewright.targets.sizes import round_up


@dataclass(frozen=True)
class Sliding:
    """Along the dimension at `position`, the box of `extent` began at `before` a step ago."""

    position: int
    extent: int
    before: Expr
    is_first: Expr


@dataclass(frozen=True)
class Placement:
    """A window at the top of the last loop of its `site`, with its box's first element and size."""

    window: InferredStage
    site: Path
    lows: Sequence[Expr]
    extents: Sequence[int]
    slide: Sliding | None

    @property
    def shape(self) -> list[int]:
        """That of its storage. A dimension that slides is folded to a power of two."""
        shape = list(self.extents)
        if self.slide:
            shape[self.slide.position] = 1 << (self.slide.extent - 1).bit_length()
        return shape


def infer(
    stages: Stages, sites: Mapping[InferredStage, Path], stored: Mapping[InferredStage, int]
) -> list[Placement]:
    """Narrow each window's dimensions to what a step computes. Readers come first in the result.

    `stored` counts the loops that lie outside a window's storage, where that outlives a step.
    """
    bounds, placements = BoundsInference(stages, sites), []
    for window in sorted(sites, key=stages.in_order.index, reverse=True):
        site, slide = sites[window], None
        box = bounds.box(window, site)
        lows, extents = [bounds.value(span.low) for span in box], [span.extent for span in box]
        sizes, (var, axis), run = list(extents), site[-1], []
        for outer, each in reversed(site[stored.get(window, len(site)) :]):
            if each.dim is not axis.dim:
                break
            run.append(outer)
        if run:
            moving = [d for d, low in enumerate(lows) if var in variables(low)] or [0]
            d, step = moving[0], bounds.advance(box[moving[0]].low, site)
            check(
                len(moving) == 1 and step >= 0,
                f"{window.name} cannot slide along {axis.name}: what is read of it must move "
                "forwards, along one dimension; leave out store_at",
            )
            before, is_first = substitute(lows[d], {var: var - 1}), tirx.EQ(sum(run), index(0))
            slide, sizes[d] = Sliding(d, extents[d], before, is_first), min(step or 1, extents[d])
        for dim, size in zip(window.dims, sizes, strict=True):
            dim.size = size
        placements.append(Placement(window, site, lows, extents, slide))
    return placements


def attach(body: Stmt, stages: Stages, placements: Sequence[Placement]) -> Stmt:
    """The body has each window's loops at its top level, over a buffer of the whole tensor."""
    dims = {axis.dim for stage in stages.in_order for axis in stage.axes}
    unmoved = {dim.origin: index(0) for dim in dims if isinstance(dim.origin, tirx.Var)}
    for placement in placements:
        body = _attached(body, placement)
        for dim in placement.window.dims:
            del unmoved[expect(dim.origin, Var)]
    return substitute(body, unmoved) if unmoved else body


def _attached(body: Stmt, placement: Placement) -> Stmt:
    window, slide, shape = placement.window, placement.slide, placement.shape
    origins = [expect(dim.origin, Var) for dim in window.dims]
    nests = expect(body, tirx.SeqStmt).seq
    own = [each for each in nests if origins[0] in variables(each)]
    body = sequence(*(each for each in nests if origins[0] not in variables(each)))
    values, loops = dict(zip(origins, placement.lows, strict=True)), sequence(*own)
    if slide:
        origin = origins[slide.position]
        loops = _new_part(loops, slide, origin, values.pop(origin), window)
    head = [*(tirx.Bind(var, value) for var, value in values.items()), loops]

    if shape[1:] and shape[-1] > LINE // 4:  # Rows start on cache lines.
        shape = [*shape[:-1], round_up(shape[-1], LINE // 4)]
    storage = buffer(shape, str(window.buffer.dtype), window.name)

    def local(at: Sequence[Expr], mutator: Mutator) -> list[Expr]:
        return [
            mutator.mutate(i) - low if low in values else mutator.mutate(i) % size
            for i, low, size in zip(at, origins, placement.shape, strict=True)
        ]

    def load(node: Load, mutator: Mutator) -> Expr:
        if not node.source.same_as(window.buffer):
            return mutator.default_mutate(node)
        return tirx.BufferLoad(storage, local(node.indices, mutator))

    def store(node: Store, mutator: Mutator) -> Stmt:
        if not node.buffer.same_as(window.buffer):
            return mutator.default_mutate(node)
        return tirx.BufferStore(storage, mutator.mutate(node.value), local(node.indices, mutator))

    def insert(loop: tirx.For) -> Stmt:
        if not loop.loop_var.same_as(placement.site[-1][0]):
            return loop
        inside = sequence(*head, loop.body)
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, inside)

    body = tvm_ffi.structural_map(body, (tirx.For, insert))
    return tvm_ffi.structural_mutate(body, [(ir.TensorLoad, load), (tirx.BufferStore, store)])


def _new_part(loops: Stmt, slide: Sliding, origin: Var, low: Expr, window: InferredStage) -> Stmt:
    """Run the loops as often as covers what the last step's box did not, up to this one's end."""
    size, extent = int(window.dims[slide.position].size), index(slide.extent)
    count, turn = tirx.Var("count", INDEX), tirx.Var("turn", INDEX)
    afresh = tirx.Or(slide.is_first, low < slide.before)
    new = tirx.Select(afresh, extent, tirx.min(low - slide.before, extent))
    start = tirx.Bind(origin, low + tirx.max(extent - (count - turn) * size, index(0)))
    turns = tirx.For(turn, index(0), count, tirx.ForKind.SERIAL, sequence(start, loops))
    return sequence(tirx.Bind(count, (new + size - 1) // size), turns)
