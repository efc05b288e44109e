"""Bounds for long computations, in which worst cases would pile up until any result passed.

The reference runs once exactly, and a few times more with each rounding replaced by an error of its
greatest size and a random sign. A kernel may be off by a few times the furthest that those get.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import sqrt

import numpy as np

from tilewright.kernels.reference.bounds import EPSILON, TINY, Array, Bounds, wide
from tilewright.kernels.reference.sums import FPMATH_ERROR
from tilewright.problems.dtypes import DType

_MARGIN = 4
_WIDE_AT_ONCE = 1 << 20
_FEW_ELEMENTS = 256  # Signs may happen to cancel in all of so few, so they get more runs.
_ROUNDING = {DType.BF16: (2.0**-8, 0.0), DType.F16: (2.0**-11, 2.0**-25)}


@dataclass(frozen=True)
class Noise:
    """Without a generator, there is none."""

    rng: np.random.Generator | None
    fpmath: str

    def add(self, x: Array, size: Array | float) -> Array:
        if self.rng is None:
            return x
        return np.asarray(x + size * (2 * self.rng.integers(0, 2, x.shape, np.int8) - 1))

    def stored(self, x: Array, type: DType = DType.F32) -> Array:
        relative, floor = _ROUNDING.get(type, (4 * EPSILON, 0.0))
        return self.add(x, relative * np.abs(x) + floor)

    def product(self, a: Array, b: Array) -> Array:
        k, products, squares = a.shape[-1], [], 0.0
        for part in map(wide, np.array_split(b, 1 + b.size // _WIDE_AT_ONCE, -1)):
            products.append(a @ part)
            squares += float(np.square(part).sum())
        typical = sqrt(np.square(a).mean() * squares / max(1, b.size) * k)
        error = typical * (2 * EPSILON * sqrt(k) + FPMATH_ERROR[self.fpmath])
        return self.add(np.concatenate(products, -1), error)


def settled(compute: Callable[[Noise], Mapping[str, Array]], fpmath: str) -> dict[str, Bounds]:
    exact = compute(Noise(None, fpmath))
    furthest = dict.fromkeys(exact, 0.0)
    few = min(value.size for value in exact.values()) < _FEW_ELEMENTS
    for seed in range(4 if few else 1):
        for name, value in compute(Noise(np.random.default_rng(seed), fpmath)).items():
            gaps = np.abs(value - exact[name])
            furthest[name] = gaps.max(initial=furthest[name], where=np.isfinite(gaps))
    return {
        name: Bounds.around(value, _MARGIN * (furthest[name] + EPSILON * np.abs(value)) + TINY)
        for name, value in exact.items()
    }
