"""Packed weights whose column sums know the image's borders.

A zero point of src leaves the inner loop as `za * sum(w - zw)`, over the taps that are not padding.
Those differ near a border, so each border position has sums of its own; the interior shares one.
"""

from tvm import tirx

from tilewright.dsl.cpu.conv.frame import ImageSpace
from tilewright.dsl.cpu.dims import Dim
from tilewright.dsl.cpu.gemm.weights import PackedWeights
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stages import Stages
from tilewright.dsl.expr import Expr, cast, guarded, substitute


class ImageWeights(PackedWeights):
    frame: ImageSpace

    def _kinds_of_sum(self) -> list[int]:
        return [borders.kinds for borders in self.frame.borders]

    def centred_sum(self, group: Expr, zero: Expr | None) -> Expr:
        kinds = (b.kind(self.frame.at[b.slide.position]) for b in self.frame.borders)
        return self._sum_at(self.frame.weight_set(), *kinds)

    def _add_up(self, threads: int) -> Plan:
        frame, op = self.frame, self.frame.pattern
        nest, sets = Stages(frame.memory), frame.weight_sets
        block, panel, vector, lane = self._columns()
        *taps, channel = (Dim(var.name, n).whole() for var, n in op.k.extents.items())
        kinds = [Dim(f"kind{i}", b.kinds).whole() for i, b in enumerate(self.frame.borders)]
        at = {
            **frame.weights_by_set().at,
            **{var: axis.var for var, axis in zip(op.k.extents, [*taps, channel], strict=True)},
            **{
                b.slide.position: b.position(k.var)
                for b, k in zip(self.frame.borders, kinds, strict=True)
            },
        }
        outer = [sets, block, panel, vector]
        weight = cast(substitute(op.b.unscaled(), at), str(self._sums.dtype))
        by_tap = nest.reduction(
            "tap_sums", [*outer, *taps, channel, lane], [channel], guarded(lane.inside(), weight)
        )
        term = substitute(guarded(op.a.inside, by_tap()), at)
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
