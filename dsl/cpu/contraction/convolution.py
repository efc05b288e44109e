"""A convolution as a contraction with one more dimension, the lines of an image, and padding."""

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from tilewright.dsl.cpu.builder import Builder
from tilewright.dsl.cpu.contraction.accumulator import Accumulator
from tilewright.dsl.cpu.contraction.packing import PackedB
from tilewright.dsl.cpu.contraction.steps import Source, TiledContraction
from tilewright.dsl.cpu.dims import Axis, Dim, check
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stages
from tilewright.dsl.cpu.stream.tiles import settled
from tilewright.dsl.expr import Expr, all_of, cast, guarded, index, substitute, type_of, variables
from tilewright.dsl.patterns.contraction import Axes, Contraction
from tilewright.dsl.patterns.window import Borders, Span, conjuncts, slides_of
from tilewright.targets.instructions import Mma
from tilewright.targets.sizes import ceil_div

MOST_BORDER_TILES, MOST_COPIES = 4, 36
"""How many tiles, and lines of taps in them, are worth their own copy of the inner loop."""


class _PackedFilters(PackedB):
    """A zero point of A leaves the inner loop as `za * sum(b - zb)`, over the taps that are not
    padding. So each position at a border has sums of its own, and the interior shares one."""

    op: "TiledConvolution"

    def _kinds_of_sum(self) -> list[int]:
        return [borders.kinds for borders in self.op.borders]

    def centred_sum(self, group: Expr, zero: Expr | None) -> Expr:
        kinds = (b.kind(self.op.at[b.slide.position]) for b in self.op.borders)
        return self._sum_at(self.op.weight_set(), *kinds)

    def _add_up(self, threads: int) -> Plan:
        op, pattern, borders = self.op, self.op.pattern, self.op.borders
        stages, sets = Stages(op.memory), op.weight_sets
        block, panel, vector, lane = self._columns()
        *taps, channel = (Dim(var.name, n).whole() for var, n in pattern.k.extents.items())
        kinds = [Dim(f"kind{i}", b.kinds).whole() for i, b in enumerate(borders)]
        at = {
            **op.weights_by_set().at,
            **{var: a.var for var, a in zip(pattern.k.extents, [*taps, channel], strict=True)},
        }
        outer = [sets, block, panel, vector]
        place = self._sum_at(sets.dim.index, *(kind.var for kind in kinds))
        weight = cast(substitute(pattern.b.unscaled(), at), type_of(place))
        by_tap = stages.reduction(
            "tap_sums", [*outer, *taps, channel, lane], [channel], guarded(lane.inside(), weight)
        )
        tests = conjuncts(pattern.a.inside)
        for b, kind in zip(borders, kinds, strict=True):
            tests = [
                b.inside(c, kind.var) if b.slide.position in variables(c) else c for c in tests
            ]
        term = substitute(guarded(all_of(tests), by_tap()), at)
        sums = stages.reduction("sums", [*outer, *kinds, *taps, lane], taps, term)
        store = stages.output(
            "keep", sums.held, tirx.BufferStore(place.source, sums(), place.indices)
        )

        p = Plan(stages)
        p.compute_at(sums, store, kinds[-1])
        p.compute_at(by_tap, store, vector)
        p.parallelize(store, [sets, block], threads)
        for stage in (by_tap, sums, store):
            p.vectorize(stage, lane, op.mma.n)
        return p


class TiledConvolution(TiledContraction):
    """`m` runs along the last spatial axis and `lines` along the one before; the rest is batch.

    `k` is the channels, with the taps along so many of the last axes as are `merged`.

    If `wrapped`, `m` goes on from each line to the next, with a few idle rows between, so that a
    tap moves every row by the same number of pixels. A line then takes `pitch` rows, and `lines`
    has one step.
    """

    _panels = _PackedFilters
    lines: Dim

    def __init__(
        self, loops: Builder, pattern: Contraction, mma: Mma, merged: int, wrapped: bool = False
    ) -> None:
        self.slides, self.merged, self.wrapped = slides_of(pattern), merged, wrapped
        self.borders = [Borders.of(pattern, slide) for slide in self.slides]
        *_, (self.channel, self.channels) = pattern.k.extents.items()
        tiled = {slide.position for slide in self.slides[-2:]}
        outputs = {**pattern.m.extents, **pattern.batch.extents}
        batch = Axes({var: extent for var, extent in outputs.items() if var not in tiled})
        *_, x = self.slides
        m, lines = Axes({x.position: x.outputs}), self.slides[-2:-1]
        if wrapped:
            check(lines and not merged, "only separate taps over several lines can be wrapped")
            check(isinstance(m.size * lines[0].outputs, int), "a wrapped image has a fixed size")
            span, y = Span(x, index(0), x.outputs), lines.pop()
            self.pitch = ceil_div(span.length, span.steps[0] or 1)
            m = Axes({y.position: y.outputs, x.position: self.pitch})
            pattern = replace(pattern, where=all_of([pattern.where, x.position < x.outputs]))
        super().__init__(loops, replace(pattern, batch=batch, m=m), mma, len(self.slides) - merged)
        self.lines = Dim("l", lines[0].outputs if lines else 1)
        self.at |= {slide.position: self.lines.index for slide in lines}
        self.is_output = self.at[x.position] < x.outputs if wrapped else None

    def accumulate(self, a: Source, b: Source, order: Sequence[Axis]) -> Accumulator:
        if a is self.a and self.m.varies:
            *_, row = (axis for axis in order if axis.dim is self.m)
            inside = all_of(settled(test, row) for test in conjuncts(self.a.inside))
            a = self.a = replace(self.a, factor=replace(self.a.factor, inside=inside))
        return super().accumulate(a, b, order)

    accumulate.__doc__ = TiledContraction.accumulate.__doc__

    def skip_padding(self, p: Plan, acc: Accumulator, by_row: bool) -> None:
        """Leave out the taps at which a whole tile is padding and, if `by_row`, single rows' too.

        for mt, kh, kw, mi:                for mt in (first, the interior, last):
            acc[mi] += a . b        ->         for kh, if it is inside:
                                                   for kw, mi in unrolled:
                                                       if (mt, kw, mi) is inside: ...   # constant
        """
        t, waiting = acc.tile, [*conjuncts(self.a.inside), *conjuncts(self.b.inside)]
        waiting = [settled(test, t.mi) for test in waiting]
        unknown = {self.k.index, self.m.index, *(tap.dim.index for tap in self.taps)}
        for axis in [*self.taps, t.mi] if by_row else self.taps:
            unknown.remove(axis.dim.index)
            if known := [c for c in waiting if not variables(c) & unknown]:
                p.skip_unless(acc, axis, all_of(known))
            waiting = [c for c in waiting if variables(c) & unknown]
        if not by_row:
            return
        borders, pieces = self.borders[-1], 1
        interior = range(ceil_div(borders.first, t.mt.unit), (borders.last + 1) // t.mt.unit)
        few = t.mt.extent - len(interior) <= MOST_BORDER_TILES
        if self.m.varies:  # There is a copy for each remainder, on average half as large.
            pieces = ceil_div(t.mi.extent, 2)
        elif t.mo.extent == 1 and borders.kinds > 1 and few:
            p.peel(acc, t.mt, interior)
            pieces = t.mt.extent - len(interior[1:])
        if pieces * self.taps[-1].extent <= MOST_COPIES:
            p.unroll(acc, self.taps[-1])
