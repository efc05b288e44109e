"""Reference values with the range that honest float32 arithmetic may leave them in."""

from collections.abc import Callable
from dataclasses import dataclass
from math import sqrt
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
EPSILON = 2.0**-24
"""The relative error of one float32 rounding."""
TINY = 2.0**-126
"""Results below the least normal float32 may be flushed to zero."""


@dataclass(frozen=True)
class Bounds:
    """Float64 values, and the least and greatest that a right kernel may hold before its store.

    Rounding is monotonic, so a stored result is right if it lies between `low` and `high` once
    they are rounded (and saturated) to its type. A NaN `value` demands NaN of a float output and
    nothing of an integer one. Bounds of (-inf, inf) mark an input so close to a pole or to the
    edge of a domain that any result is right, NaN included.
    """

    value: Array
    low: Array
    high: Array

    @classmethod
    def around(cls, value: Array, error: Array | float = 0.0) -> "Bounds":
        if np.ndim(error) == 0 and error == 0:
            return cls(value, value, value)
        error = np.where(np.isfinite(value), error, 0.0)
        return cls(value, value - error, value + error)

    def map(
        self, f: Callable[[Array], Array], ulps: float = 1.0, floor: Array | float = 0.0
    ) -> "Bounds":
        """Pass through `f`, which a kernel computes to within `ulps` roundings plus `floor`."""
        value = f(self.value)
        low = high = value
        if self.low is not self.high:
            ends = f(self.low), f(self.high)
            undecided = np.isnan(ends[0]) != np.isnan(ends[1])
            undecided |= np.isneginf(self.low) & np.isposinf(self.high)
            low = np.where(undecided, -np.inf, np.minimum(np.minimum(*ends), value))
            high = np.where(undecided, np.inf, np.maximum(np.maximum(*ends), value))
        return Bounds(value, low, high).widened(ulps, floor)

    def widened(self, ulps: float, floor: Array | float = 0.0) -> "Bounds":
        """Allow `ulps` more roundings, and `floor` more absolute error."""
        if not ulps:
            return self
        error = np.where(np.isfinite(self.value), ulps * EPSILON * np.abs(self.value) + floor, 0.0)
        return Bounds(self.value, self.low - error, self.high + error)


def wide(array: Array) -> Array:
    return array.astype(np.float64)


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
