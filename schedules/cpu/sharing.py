"""The one rule by which untuned kernels divide their work among many threads."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from math import inf, prod
from typing import TypeVar

import numpy as np

from tilewright.runtime.config import Config
from tilewright.schedules.space import Space
from tilewright.targets.sizes import MANY_THREADS, task_after

EVEN = 1.1
"""The busiest thread's work over the mean, up to which a division counts as even."""
_EVEN_ENOUGH = 1.03
"""Below this, the usual config is kept without a search."""
_LEEWAY = 1.25
"""How much slower an even division may be estimated and still be taken. Traffic is a guess, while
a wait at the barrier is certain."""


@dataclass(frozen=True)
class Tasks:
    """The work in each step of each shared loop, outermost first. A task has their product.

    Threads take runs of equally many tasks or, if the outermost loop is `weighed`, of equal work.
    """

    loops: Sequence[Sequence[float]]
    weighed: Sequence[int] = ()

    def imbalance(self, threads: int) -> float:
        """The busiest thread's work over the mean."""
        count, parts = prod(map(len, self.loops)), np.arange(threads + 1)
        task = count * parts // threads
        if self.weighed:
            each = count // len(self.weighed)
            work = sum(self.weighed) * each * parts // threads
            task = task_after(work, self.weighed, each, np.clip)
        before, total = np.zeros(threads + 1), 1.0
        for steps in map(np.asarray, reversed(self.loops)):
            task, step = np.divmod(task, len(steps))
            before = (steps.cumsum() - steps)[step] * total + steps[step] * before
            total *= steps.sum()
        return float(np.diff(before + task * total).max() * threads / total)


def lengths(size: int, block: int) -> list[int]:
    """The length of each block of a dimension."""
    return [block] * (size // block) + [size % block] * bool(size % block)


class DivisibleSpace(Space):
    """A space that can say what a config's tasks are, and what they cost."""

    @abstractmethod
    def tasks(self, c: Config) -> Tasks: ...

    @abstractmethod
    def overhead(self, c: Config) -> float:
        """The factor, at least 1, by which copies and traffic add to the arithmetic."""

    def tile_cost(self, c: Config) -> float:
        """The time of the arithmetic in this register tile, in any unit."""
        return 1.0


S = TypeVar("S", bound=DivisibleSpace)


def evenly_shared(
    space: S, usual: Callable[[S], Config], tile: Sequence[str], block: Sequence[str]
) -> Config:
    """The `usual` config, with the knobs of its `tile` and `block` chosen again for many threads.

    A few threads divide blocks of the fastest tile well enough. Many may need a smaller one.
    """
    first = usual(space)
    threads = int(first["threads"])
    if threads < MANY_THREADS or space.ranged.ranges:
        return first
    if threads < (every := space.machine.threads) <= 2 * threads:  # The rest would stand waiting.
        first = space.nearest({**first, "threads": every})
        threads = int(first["threads"])
    elif space.tasks(first).imbalance(threads) <= _EVEN_ENOUGH:
        return first
    tiles = {space.nearest(c): None for c in _varied(space, first, tile)}
    best = even = (inf, first)
    for each in sorted(tiles, key=space.tile_cost):
        cycles = space.tile_cost(each)
        if cycles >= min(even[0], _LEEWAY * best[0]):
            break
        costs = {c: cycles * space.overhead(c) for c in _varied(space, each, block)}
        for c in sorted(costs, key=costs.__getitem__):
            if costs[c] >= min(even[0], _LEEWAY * best[0]):
                break
            imbalance = space.tasks(c).imbalance(threads)
            found = costs[c] * imbalance, c
            best = min(best, found, key=lambda pair: pair[0])
            even = found if imbalance <= EVEN and found[0] < even[0] else even
    _, chosen = even if even[0] <= _LEEWAY * best[0] else best
    pinned = copy(space)
    pinned.pin({name: chosen[name] for name in ("threads", *tile, *block)})
    return usual(pinned)


def divided(space: DivisibleSpace, config: Config, way: str) -> Config:
    """The config with threads sharing only the `rows` of its result, or only the `columns`.

    It stays as it is if that is estimated to lose more than any neighbouring kernel could gain.
    """

    def cost(c: Config) -> float:
        return space.overhead(c) * space.tasks(c).imbalance(threads)

    rows = [name for name in ("m_block", "line_block") if name in space.knobs]
    if "n_block" not in space.knobs or (threads := int(config["threads"])) == 1:
        return config
    whole, shared = (["n_block"], rows) if way == "rows" else (rows, ["n_block"])
    start = space.nearest({**config, **dict.fromkeys(whole, 1 << 40)})
    found = map(space.nearest, _varied(space, start, shared))
    best = min(found, key=cost)
    return best if cost(best) <= EVEN * cost(config) else config


def _varied(space: Space, config: Config, names: Sequence[str]) -> Iterator[Config]:
    """The config with every choice of these knobs."""
    if not names:
        yield config
        return
    for value in space.knobs[names[0]].values(space, config):
        yield from _varied(space, Config({**config, names[0]: value}), names[1:])
