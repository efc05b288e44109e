"""The softmax's gradient: online while keys stream by, and later from the rows' statistics."""

from collections.abc import Sequence
from functools import reduce
from operator import add

from tilewright.dsl import lang
from tilewright.dsl.lang import Expr, cuda
from tilewright.schedules.cuda.attention.softmax import OnlineSoftmax

STATISTICS = 3
"""A row's are the base of its powers, one over their total, and the mean of its diffs."""


class OnlineGradient(OnlineSoftmax):
    """Also keeps each row's mean so far of its diffs, under its probabilities.

    The gradient of a query is the covariance of diffs and keys under those. Welford's update finds
    it in one pass and without cancellation: when the mean moves, the sum so far is corrected by
    that much of the sum of powers x keys.
    """

    def __init__(self, grid: cuda.Grid, scale: float | None) -> None:
        super().__init__(grid, scale)
        self._weighted, self._mean, self._share, self._total = (
            cuda.Registers(2, fill=0) for _ in range(4)
        )

    def centre(
        self,
        powers: cuda.Registers,
        diffs: cuda.Registers,
        covariance: cuda.Registers,
        keys: cuda.Registers,
    ) -> None:
        """After `absorb`, turn diffs into the gradient of the logits, as far as is known. Bring
        the earlier sums of that x keys, and of powers x keys, up to date."""
        for row in range(2):
            own = [i for i in range(len(powers)) if i // 2 % 2 == row]
            rescale = self._rescale[row]
            terms = (powers[i] * diffs[i] for i in own)
            self._weighted[row] = reduce(add, terms, self._weighted[row] * rescale)
            total, weighted = (self._across_row(add, x[row]) for x in (self._sum, self._weighted))
            zero = lang.cast(0, "float32")
            share = cuda.bind(cuda.select(total == 0, zero, self._grid.reciprocal(total)))
            mean = cuda.bind(weighted * share)
            remains = cuda.bind(self._total[row] * rescale * share)
            moved, shift = cuda.bind((self._mean[row] - mean) * share), cuda.bind(-mean * share)
            for i in (i for i in range(len(keys)) if i // 2 % 2 == row):
                keys[i] *= rescale
                covariance[i] = covariance[i] * remains + keys[i] * moved
            for i in own:
                diffs[i] = powers[i] * (diffs[i] * share + shift)
            self._mean[row], self._share[row], self._total[row] = mean, share, total

    def statistics(self, row: int) -> Sequence[Expr]:
        return self._base(self._max[row]), self._share[row], self._mean[row]

    def probability(self, score: Expr, base: Expr, share: Expr) -> Expr:
        """From the first two of its row's statistics."""
        return self._grid.exp2(self._exponent(score, base)) * share
