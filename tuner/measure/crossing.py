"""Moving the boundaries between a range's parts to where the neighbours' times cross."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from math import isqrt

from tilewright.problems import sizes
from tilewright.problems.problem import Problem
from tilewright.problems.samples import Part, Point
from tilewright.runtime.config import Config

Tuned = tuple[Part, Config]
Speedup = Callable[[Point, Tuned, Tuned], float]
"""How much faster the second part is than the first, at some sizes."""

_STEPS = 2
_TIE = 1.02


def moved(whole: Problem, parts: Sequence[Tuned], speedup: Speedup) -> list[Tuned]:
    """Parts with the same first limits make a group. Its first part stands for it."""
    limits = [list(part.limits) for part, _ in parts]
    for level, measure in enumerate(whole.measures):
        prefixes = [part.limits[: level + 1] for part, _ in parts]
        groups = [list(each) for _, each in groupby(range(len(parts)), prefixes.__getitem__)]
        for below, above in pairwise(groups):
            first, second = parts[below[0]], parts[above[0]]
            if prefixes[below[0]][:-1] == prefixes[above[0]][:-1] and first[1] != second[1]:
                limit = _crossing(measure, first, second, speedup)
                for i in below if limit is not None else ():
                    limits[i][level] = limit
    pairs = zip(parts, limits, strict=True)
    return [(replace(part, limits=tuple(ends)), config) for (part, config), ends in pairs]


def _crossing(measure: int, first: Tuned, second: Tuned, speedup: Speedup) -> int | None:
    """By bisection on a logarithmic scale. None if nothing was measured."""
    low, high, limit = first[0].at, second[0].at, None
    for _ in range(_STEPS):
        point = {name: round((low[name] * high[name]) ** 0.5) for name in low}
        least, middle, most = (sizes.evaluated(measure, at) for at in (low, point, high))
        if not least < middle < most:
            break
        if 1 / _TIE < (ratio := speedup(point, first, second)) < _TIE:
            return middle
        low, high = (low, point) if ratio > 1 else (point, high)
        limit = isqrt(middle * (least if ratio > 1 else most))
    return limit
