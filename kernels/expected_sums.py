"""What the references of reductions share."""

from math import sqrt

import numpy as np

from tilewright.kernels.bounds import EPSILON, Array, Bounds


def sum_error(terms: int) -> float:
    """Relative to the sum of the terms' magnitudes. Roundings add up as a random walk."""
    return (2 + 2 * sqrt(terms)) * EPSILON


def anything_where(undecided: Array, x: Bounds) -> Bounds:
    """Leave some results open."""
    low, high = np.where(undecided, -np.inf, x.low), np.where(undecided, np.inf, x.high)
    return Bounds(x.value, low, high)


def in_single(x: Bounds) -> Bounds:
    """Exact values, as float32 holds them."""
    return x.map(lambda v: v.astype(np.float32).astype(np.float64), ulps=0)
