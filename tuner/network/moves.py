"""Which change to try next on a kernel, learnt from what like changes did for the others."""

import random
from collections import defaultdict
from collections.abc import Collection, Iterator

from tilewright.runtime.config import Config
from tilewright.schedules.space import Space

Move = tuple[object, ...]
"""A schedule, one of its knobs, and a value for that or the direction in which it goes."""

_HOPE, _DOUBT = 0.01, 0.02
"""The gain that an untried move is taken to have, and the deviation of that."""
_WORST = -0.1
"""Any greater loss says more of the kernel than of the move."""
_FEW = 3
_UNSIZED = ("prefetch",)


class Moves:
    """Thompson sampling: each move draws a gain around the mean of those that it has had."""

    def __init__(self, rng: random.Random) -> None:
        self._rng, self._gains = rng, defaultdict[Move, list[float]](lambda: [_HOPE])

    def next(
        self, space: Space, config: Config, tried: Collection[Config]
    ) -> tuple[Move, Config] | None:
        found = [(move, c) for move, c in _neighbours(space, config) if c not in tried]
        draws = {move: self._draw(move) for move, _ in found}
        return max(found, key=lambda pair: draws[pair[0]], default=None)

    def learn(self, move: Move, gain: float) -> None:
        self._gains[move].append(max(gain, _WORST))

    def _draw(self, move: Move) -> float:
        gains = self._gains[move]
        return self._rng.gauss(sum(gains) / len(gains), _DOUBT / len(gains) ** 0.5)


def _neighbours(space: Space, config: Config) -> Iterator[tuple[Move, Config]]:
    """A size goes to the legal one next to it, or to the greatest."""
    for name, knob in space.knobs.items():
        now, values = config[name], list(knob.values(space, config))
        moves: dict[Move, int | str] = {(space.name, name, v): v for v in values if v != now}
        if isinstance(now, int) and name not in _UNSIZED and max(map(int, values)) > _FEW:
            sizes, moves = sorted(map(int, values)), {}
            if less := [size for size in sizes if size < now]:
                moves[space.name, name, "less"] = less[-1]
            if more := [size for size in sizes if size > now]:
                moves[space.name, name, "most"], moves[space.name, name, "more"] = more[-1], more[0]
        for move, value in moves.items():
            yield move, space.nearest({**config, name: value})
