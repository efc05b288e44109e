"""The online softmax of a warpgroup's rows, over scores that arrive a block of keys at a time."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import reduce
from math import e, inf, log2
from operator import add

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, cuda

_ROWS = range(2)  # A thread holds parts of two rows, and shares each with three others.


class OnlineSoftmax:
    """Keeps each row's greatest logit so far, and the total of its probabilities relative to that.

    Logits are scores times a positive `scale`. If that is None, they are given as they are, and
    may be so large, as under an additive mask, that the maximum is subtracted before any rounding.
    """

    def __init__(self, grid: cuda.Grid, scale: float | None) -> None:
        self._grid, self._scale, self._wide = grid, (scale or 1.0) * log2(e), scale is None
        self._max = cuda.Registers(2, fill=-inf)
        self._sum, self._rescale = cuda.Registers(2, fill=0), cuda.Registers(2)

    def absorb(self, scores: cuda.Registers, offsets: Sequence[Expr] = ()) -> None:
        """Turn scores into probabilities. Earlier sums must then be `rescale`d.

        With `offsets`, this thread's scores of each row are that much greater than they seem.
        """
        for row in _ROWS:
            own = of_row(scores, row)
            terms = [scores[i] for i in own]
            terms = [reduce(cuda.greatest, terms) + offsets[row]] if offsets else terms
            row_max = self._across_row(cuda.greatest, reduce(cuda.greatest, terms, self._max[row]))
            base = self._base(row_max)
            self._rescale[row] = self._grid.exp2(self._exponent(self._max[row], base, fused=False))
            self._max[row] = row_max
            base = cuda.bind(base - offsets[row] * self._scale) if offsets else base
            for i in own:
                scores[i] = self._grid.exp2(self._exponent(scores[i], base))
            earlier = self._sum[row] * self._rescale[row]
            self._sum[row] = reduce(add, (scores[i] for i in own), earlier)

    def begin(self, scores: cuda.Registers, offsets: Sequence[Expr] = ()) -> None:
        """As `absorb`, for a first block, which leaves nothing to rescale."""
        self.absorb(scores, offsets)

    def rescale(self, acc: cuda.Registers) -> None:
        self._multiply(acc)

    def normalize(self, acc: cuda.Registers) -> None:
        """Divide by each row's total, that of all blocks if a cluster has split the keys. A row
        with no key to see gets zeros."""
        grid = self._grid
        totals = [self._across_row(add, self._sum[row]) for row in _ROWS]
        weights = [1.0, 1.0]
        if grid.cluster > 1:
            weights, totals = self._merge(grid, totals)
        for row in _ROWS:
            share = weights[row] * grid.reciprocal(totals[row])
            self._rescale[row] = cuda.select(totals[row] == 0, lang.cast(0, "float32"), share)
        self._multiply(acc)

    def _multiply(self, acc: cuda.Registers) -> None:
        for i in range(len(acc)):
            acc[i] *= self._rescale[i // 2 % 2]

    def _merge(self, grid: cuda.Grid, totals: Sequence[Expr]) -> tuple[list[Expr], list[Expr]]:
        """This block's weight against the cluster's maximum, and the cluster's total. One sync."""
        blocks, stride = range(grid.cluster), 16 * cuda.WARPGROUP
        slots = grid.shared(grid.cluster * stride) + 16 * grid.thread
        for block in blocks:
            there = grid.in_block(slots + grid.block % grid.cluster * stride, block)
            grid.store("shared::cluster", there, [*self._max, *totals])
        grid.sync_cluster()
        parts = [grid.load("shared", slots + block * stride, 4, "float32") for block in blocks]
        weights, merged = [], []
        for row in _ROWS:
            base = self._base(reduce(cuda.greatest, (part[row] for part in parts)))
            own, *each = (
                self._grid.exp2(self._exponent(maxima[row], base, fused=False))
                for maxima in (self._max, *parts)
            )
            weights.append(own)
            merged.append(
                cuda.bind(sum(w * part[2 + row] for w, part in zip(each, parts, strict=True)))
            )
        return weights, merged

    def _base(self, row_max: Expr) -> Expr:
        """What to subtract for a maximum: nothing, while the whole row is masked."""
        finite = cuda.select(
            row_max == lang.cast(-inf, "float32"), lang.cast(0, "float32"), row_max
        )
        return cuda.bind(finite if self._wide else self._scaled(finite))

    def _exponent(self, score: Expr, base: Expr, fused: bool = True) -> Expr:
        """Unless `fused`, an earlier maximum is rounded just as it was when it was the base."""
        if self._wide:
            return (score - base) * self._scale
        return (score * self._scale if fused else self._scaled(score)) - base

    def _scaled(self, x: Expr) -> Expr:
        return cuda.asm_value(
            "float32", "mul.rn.f32 %0, %1, %2", x, lang.cast(self._scale, "float32")
        )

    def _across_row(self, combine: Callable[[Expr, Expr], Expr], x: Expr) -> Expr:
        for lane in (1, 2):
            x = cuda.bind(x)
            x = combine(x, self._grid.shuffle(x, lane))
        return cuda.bind(x)


class LazySoftmax(OnlineSoftmax):
    """A row keeps its maximum until a logit passes that by the `headroom`, a power of two that
    probabilities may then reach. Most blocks thus need no shuffles, and leave the sums alone."""

    def __init__(self, grid: cuda.Grid, scale: float | None, headroom: float = 5.0) -> None:
        super().__init__(grid, scale)
        self._headroom, self._bases = headroom, cuda.Registers(2, fill=0)
        self._risen = cuda.Registers(1, "int32", 0)
        self._rescale.fill(1)

    def begin(self, scores: cuda.Registers, offsets: Sequence[Expr] = ()) -> None:
        self._raise(_peaks(scores, offsets))
        self._exponentiate(scores, offsets)

    def absorb(self, scores: cuda.Registers, offsets: Sequence[Expr] = ()) -> None:
        peaks = _peaks(scores, offsets)
        self._risen[0] = lang.cast(self._passes(peaks, 0) | self._passes(peaks, 1), "int32")
        vote = "setp.ne.s32 p, %0, 0; vote.sync.any.pred p, p, -1; selp.s32 %0, 1, 0, p;"
        cuda.asm(f"{{.reg .pred p; {vote}}}", updates=[*self._risen])
        with self._when_risen():
            self._raise(peaks)
        self._exponentiate(scores, offsets)

    def rescale(self, acc: cuda.Registers) -> None:
        with self._when_risen():
            self._multiply(acc)

    def _when_risen(self) -> AbstractContextManager[object]:
        """If the last block raised the maximum of any row of the warp."""
        return cuda.when(self._risen[0] != 0)

    def _passes(self, peaks: Sequence[Expr], row: int) -> Expr:
        return (peaks[row] - self._max[row]) * self._scale > self._headroom

    def _raise(self, own: Sequence[Expr]) -> None:
        """Each row decides for itself, so that its result does not depend on its neighbours."""
        peaks = [self._across_row(cuda.greatest, peak) for peak in own]
        for row in _ROWS:
            old = cuda.bind(self._max[row])
            self._max[row] = cuda.select(self._passes(peaks, row), peaks[row], old)
            self._bases[row] = self._base(self._max[row])
            self._rescale[row] = self._grid.exp2(self._exponent(old, self._bases[row], fused=False))
            self._sum[row] *= self._rescale[row]

    def _exponentiate(self, scores: cuda.Registers, offsets: Sequence[Expr]) -> None:
        for row, base in enumerate(self._bases):
            own = of_row(scores, row)
            base = cuda.bind(base - offsets[row] * self._scale if offsets else base)
            for i in own:
                scores[i] = self._grid.exp2(self._exponent(scores[i], base))
            self._sum[row] = reduce(add, (scores[i] for i in own), self._sum[row])


def of_row(sums: cuda.Registers, row: int) -> list[int]:
    """Which of a thread's sums lie in the first of its rows, or in the second."""
    return [i for i in range(len(sums)) if i // 2 % 2 == row]


def _peaks(scores: cuda.Registers, offsets: Sequence[Expr]) -> list[Expr]:
    peaks = (reduce(cuda.greatest, (scores[i] for i in of_row(scores, row))) for row in _ROWS)
    return [cuda.bind(x + offsets[row] if offsets else x) for row, x in enumerate(peaks)]
