"""The online softmax of a warpgroup's rows, over scores that arrive a block of keys at a time."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import inf

from tvm import tirx

from tilewright.dsl.cuda import ptx, storage
from tilewright.dsl.cuda.evaluate import LOG2_E
from tilewright.dsl.cuda.grid import Grid
from tilewright.dsl.cuda.ir import WARPGROUP, Registers, cast, let
from tilewright.dsl.expr import Expr
from tilewright.problems.dtypes import DType

_ROWS = range(2)  # A thread holds parts of two rows, and shares each with three others.


class OnlineSoftmax:
    """Keeps each row's greatest logit so far, and the total of its powers relative to that.

    Logits are scores times a positive `gain`. If `wide`, they may be so large, as under an additive
    mask, that the peak has to be subtracted before anything is rounded.
    """

    def __init__(self, gain: float, wide: bool) -> None:
        self._scale, self._wide = gain * LOG2_E, wide
        self._peak, self._total = Registers(2, fill=-inf), Registers(2, fill=0)
        self._factor = Registers(2)

    def absorb(self, scores: Registers) -> None:
        """Turn scores into powers. Earlier sums must then be `rescale`d."""
        for row in _ROWS:
            own = [i for i in range(len(scores)) if i // 2 % 2 == row]
            peak = _across_row(
                tirx.max, reduce(tirx.max, (scores[i] for i in own), self._peak[row])
            )
            base = self._base(peak)
            self._factor[row] = ptx.exp2(self._exponent(self._peak[row], base, fused=False))
            self._peak[row] = peak
            for i in own:
                scores[i] = ptx.exp2(self._exponent(scores[i], base))
            earlier = self._total[row] * self._factor[row]
            self._total[row] = reduce(tirx.Add, (scores[i] for i in own), earlier)

    def rescale(self, sums: Registers) -> None:
        for i in range(len(sums)):
            sums[i] *= self._factor[i // 2 % 2]

    def normalize(self, grid: Grid, sums: Registers) -> None:
        """Divide by each row's total, that of all blocks if a cluster has split the keys. A row
        with no key to see gets zeros."""
        totals = [_across_row(tirx.Add, self._total[row]) for row in _ROWS]
        weights = [1.0, 1.0]
        if grid.cluster > 1:
            weights, totals = self._merge(grid, totals)
        for row in _ROWS:
            share = weights[row] * ptx.reciprocal(totals[row])
            self._factor[row] = tirx.Select(totals[row] == 0, cast("float32", 0), share)
        self.rescale(sums)

    def _merge(self, grid: Grid, totals: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
        """This block's weight against the cluster's peak, and the cluster's total. One sync."""
        blocks, stride = range(grid.cluster), 16 * WARPGROUP
        slots = grid.shared(grid.cluster * stride) + 16 * grid.thread
        for block in blocks:
            there = ptx.in_block(slots + grid.block % grid.cluster * stride, block)
            ptx.store("shared::cluster", there, [*self._peak, *totals])
        ptx.sync_cluster()
        parts = [ptx.load("shared", slots + block * stride, 4, "float32") for block in blocks]
        weights, merged = [], []
        for row in _ROWS:
            base = self._base(reduce(tirx.max, (part[row] for part in parts)))
            own, *each = (
                ptx.exp2(self._exponent(peaks[row], base, fused=False))
                for peaks in (self._peak, *parts)
            )
            weights.append(own)
            merged.append(let(sum(w * part[2 + row] for w, part in zip(each, parts, strict=True))))
        return weights, merged

    def _base(self, peak: Expr) -> Expr:
        """What to subtract for a peak: nothing, while the whole row is masked."""
        finite = tirx.Select(peak == cast("float32", -inf), cast("float32", 0), peak)
        return let(finite if self._wide else self._scaled(finite))

    def _exponent(self, score: Expr, base: Expr, fused: bool = True) -> Expr:
        """Unless `fused`, an earlier peak is rounded just as it was when it was the base."""
        if self._wide:
            return (score - base) * self._scale
        return (score * self._scale if fused else self._scaled(score)) - base

    def _scaled(self, x: Expr) -> Expr:
        return ptx.value("float32", "mul.rn.f32 %0, %1, %2", x, cast("float32", self._scale))


def round_to(type: DType, powers: Registers, operand: Registers) -> None:
    """Powers as the left operand of the next product: four words for each 16 keys."""
    for i, word in enumerate(storage.pack(type, list(powers))):
        operand[i] = word


def _across_row(combine: Callable[[Expr, Expr], Expr], x: Expr) -> Expr:
    for lane in (1, 2):
        x = let(x)
        x = combine(x, ptx.shuffle(x, lane))
    return let(x)
