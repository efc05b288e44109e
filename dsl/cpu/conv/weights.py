"""Packed weights whose column sums know the image's borders.

A zero point of src leaves the inner loop as `za * sum(w - zw)`, over the taps that are not padding.
Those differ near a border, so each border position has sums of its own; the interior shares one.
"""

from dataclasses import dataclass
from functools import cached_property

from tvm import ir, sym, tirx

from tilewright.dsl.cpu.conv.frame import ImageFrame
from tilewright.dsl.cpu.conv.slides import Slide, conjuncts
from tilewright.dsl.cpu.dims import Dim
from tilewright.dsl.cpu.gemm.weights import PackedWeights
from tilewright.dsl.cpu.nest import Nest
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.expr import Expr, cast, guarded, index, substitute, variables


@dataclass(frozen=True)
class _Borders:
    """The outputs from `first` to `last` have all their taps, and count as one kind."""

    slide: Slide
    first: int
    last: int

    @classmethod
    def of(cls, frame: ImageFrame, slide: Slide) -> "_Borders":
        op, analyzer = frame.op, sym.Analyzer()
        for var, extent in {**op.batch.extents, **op.depth.extents}.items():
            analyzer.bind(var, ir.Range(index(0), index(extent)))
        bounds = [c for c in conjuncts(op.left.inside) if slide.position in variables(c)]

        def is_whole(x: int) -> bool:
            return all(
                analyzer.can_prove(substitute(c, {slide.position: index(x)})) for c in bounds
            )

        outputs = range(slide.outputs)
        return cls(slide, *(next(filter(is_whole, xs), 0) for xs in (outputs, outputs[::-1])))

    @property
    def kinds(self) -> int:
        return self.slide.outputs - (self.last - self.first)

    def kind(self, position: Expr) -> Expr:
        return tirx.min(position, self.first) + tirx.max(position - self.last, 0)

    def position(self, kind: Expr) -> Expr:
        return tirx.Select(kind > self.first, kind + (self.last - self.first), kind)


class ImageWeights(PackedWeights):
    frame: ImageFrame

    @cached_property
    def _borders(self) -> list[_Borders]:
        return [_Borders.of(self.frame, slide) for slide in self.frame.slides]

    def _kinds_of_sum(self) -> list[int]:
        return [borders.kinds for borders in self._borders]

    def centred_sum(self, group: Expr, zero: Expr | None) -> Expr:
        kinds = (b.kind(self.frame.at[b.slide.position]) for b in self._borders)
        return self._sum_at(self.frame.weight_set(), *kinds)

    def _add_up(self, threads: int) -> Plan:
        frame, op = self.frame, self.frame.op
        nest, sets = Nest(frame.memory), frame.weight_sets
        block, panel, vector, lane = self._columns()
        *taps, channel = (Dim(var.name, n).whole() for var, n in op.depth.extents.items())
        kinds = [Dim(f"kind{i}", b.kinds).whole() for i, b in enumerate(self._borders)]
        at = {
            **frame.weights_by_set().at,
            **{var: axis.var for var, axis in zip(op.depth.extents, [*taps, channel], strict=True)},
            **{
                b.slide.position: b.position(k.var)
                for b, k in zip(self._borders, kinds, strict=True)
            },
        }
        outer = [sets, block, panel, vector]
        weight = cast(substitute(op.right.unscaled(), at), str(self._sums.dtype))
        by_tap = nest.reduction(
            "tap_sums", [*outer, *taps, channel, lane], [channel], guarded(lane.inside(), weight)
        )
        term = substitute(guarded(op.left.inside, by_tap()), at)
        sums = nest.reduction("sums", [*outer, *kinds, *taps, lane], taps, term)
        place = self._sum_at(sets.dim.index, *(kind.var for kind in kinds))
        store = nest.output("keep", sums.held, tirx.BufferStore(self._sums, sums(), place.indices))

        plan = Plan(nest)
        plan.compute_at(sums, store, kinds[-1])
        plan.compute_at(by_tap, store, vector)
        plan.parallelize(store, [sets, block], threads)
        for stage in nest.stages:
            plan.vectorize(stage, lane, frame.lanes)
        return plan
