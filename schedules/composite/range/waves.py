"""The parts of a range on a GPU, where the best tile changes often: a few more rows can start a new
wave of blocks. So a few configs take turns, over many short intervals."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from tilewright.problems import sizes
from tilewright.problems.problem import Problem
from tilewright.problems.samples import Part, Point
from tilewright.runtime.config import Config
from tilewright.schedules.space import Space

_INTERVALS = 8  # between two sample points
_MOST_CONFIGS = 8
_MEAN_LOSS, _MOST_LOSS, _HYSTERESIS = 0.015, 0.06, 0.015  # as differences of logarithms

Parts = Sequence[tuple[Part, Config]]


def in_turns(problem: Problem, parts: Parts, space_at: Callable[[Point], Space]) -> Parts:
    """Of the parts' configs and the defaults halfway between them, the fewest that come near the
    best at every size, each over the intervals that suit it. Unless one schedule estimates all
    their times, the parts stay as they are."""
    last, lead = parts[-1]
    alike = {config["schedule"] for _, config in parts} == {lead["schedule"]}
    if len(problem.measures) > 1 or not alike or not space_at(last.at).cycles(lead):
        return parts
    points = list(_refined([part.at for part, _ in parts]))
    spaces = list(map(space_at, points))
    if any(space.name != lead["schedule"] for space in spaces):
        return parts
    changes = [(low.at, high.at) for (low, a), (high, b) in pairwise(parts) if a != b]
    middles = [{n: (low[n] + high[n]) // 2 for n in low} for low, high in changes]
    homes = {space_at(at).default(): at for at in middles} | {c: part.at for part, c in parts}
    losses = _losses(spaces, list(homes))
    chosen = _fewest(losses)
    turns = [(Part(homes[chosen[0]], (None,)), chosen[0])]
    for i, at in reversed(list(enumerate(points))):
        best = min(chosen, key=lambda config: losses[config][i])
        if losses[best][i] + _HYSTERESIS < losses[turns[-1][1]][i]:
            turns.append((Part(homes[best], (sizes.evaluated(problem.measures[0], at),)), best))
    return turns[::-1]


def _refined(ladder: Sequence[Point]) -> Iterator[Point]:
    for low, high in pairwise(ladder):
        steps = range(_INTERVALS)
        between = ([low[n] + (high[n] - low[n]) * i // _INTERVALS for n in low] for i in steps)
        yield from (dict(zip(low, at, strict=True)) for at in dict.fromkeys(map(tuple, between)))
    yield ladder[-1]


def _losses(spaces: Sequence[Space], configs: Sequence[Config]) -> dict[Config, list[float]]:
    """How much slower each config is, in each space, than the best of them."""
    times = {c: [math.log(space.cycles(c) or 1) for space in spaces] for c in configs}
    best = [min(column) for column in zip(*times.values(), strict=True)]
    return {c: [t - least for t, least in zip(row, best, strict=True)] for c, row in times.items()}


def _fewest(losses: dict[Config, list[float]]) -> list[Config]:
    """Greedily, from the one for the largest calls."""
    chosen = [min(losses, key=lambda config: losses[config][-1])]
    left = losses[chosen[0]]
    while len(chosen) < _MOST_CONFIGS and (
        max(left) > _MOST_LOSS or sum(left) > _MEAN_LOSS * len(left)
    ):
        after = {config: list(map(min, left, row)) for config, row in losses.items()}
        chosen.append(min(after, key=lambda config: sum(x * x for x in after[config])))
        left = after[chosen[-1]]
    return chosen
