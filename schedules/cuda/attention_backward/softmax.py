"""The softmax's gradient: online while keys stream by, and later from the rows' statistics."""

from collections.abc import Sequence
from functools import reduce
from operator import add

from tilewright.dsl.lang import Expr, cuda
from tilewright.schedules.cuda.attention.softmax import LazySoftmax, of_row

STATISTICS = 3
"""A row's are the base of its powers, one over their total, and the mean of its diffs."""

_HEADROOM = 2.0  # Powers may reach two to this before their base is raised.


class OnlineGradient(LazySoftmax):
    """Also keeps each row's mean so far of its diffs, under its probabilities.

    The gradient of a query is the `covariance` of diffs and keys under those. Welford's update
    finds it in one pass and without cancellation: when the mean moves, the sum so far is corrected
    by that much of the sum of powers x `keys`. It is moved only when a row's maximum has risen far.
    """

    def __init__(self, grid: cuda.Grid, scale: float | None) -> None:
        super().__init__(grid, scale, _HEADROOM)
        self._weighted, self._mean, self._share, self._total = (
            cuda.Registers(2, fill=0) for _ in range(4)
        )

    def centre(self, powers: cuda.Registers, diffs: cuda.Registers, *sums: cuda.Registers) -> None:
        """After `absorb`, turn diffs into the gradient of the logits, as far as is known."""
        for row in range(2):
            terms = (powers[i] * diffs[i] for i in of_row(powers, row))
            self._weighted[row] = reduce(add, terms, self._weighted[row] * self._rescale[row])
        with self._when_risen():
            self.update(*sums)
        for row in range(2):
            shift = cuda.bind(-self._mean[row] * self._share[row])
            for i in of_row(powers, row):
                diffs[i] = powers[i] * (diffs[i] * self._share[row] + shift)

    def update(self, covariance: cuda.Registers, keys: cuda.Registers) -> None:
        """Bring the sums up to date with each row's maximum, total and mean."""
        for row in range(2):
            total, weighted = (self._across_row(add, x[row]) for x in (self._sum, self._weighted))
            share = cuda.bind(cuda.select(total == 0, total, self._grid.reciprocal(total)))
            mean, rescale = cuda.bind(weighted * share), cuda.bind(self._rescale[row])
            remains = cuda.bind(self._total[row] * rescale * share)
            moved = cuda.bind((self._mean[row] - mean) * share)
            for i in of_row(keys, row):
                keys[i] *= rescale
                covariance[i] = covariance[i] * remains + keys[i] * moved
            self._mean[row], self._share[row], self._total[row] = mean, share, total
        self._rescale.fill(1)

    def statistics(self, row: int) -> Sequence[Expr]:
        return self._bases[row], self._share[row], self._mean[row]

    def probability(self, score: Expr, base: Expr, share: Expr) -> Expr:
        """From the first two of its row's statistics."""
        return self._grid.exp2(self._exponent(score, base)) * share
