"""The bytes that a CPU thread's accesses bring into each cache, from their footprints.

A loop finds again what its last step touched if all that one step touches fits the cache. Then the
loop fetches its footprint once, and otherwise each step fetches its own.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import NamedTuple

from tilewright.tuner.model.cpu_counts import Access, Step
from tilewright.tuner.model.walk import Block, Loop

LINE = 64
_L1_WAY = 4096
"""Addresses that lie so far apart compete for one set of L1."""

_NEARBY = 256
"""Accesses that start so near to each other are taken to touch the same lines."""


class Footprint(NamedTuple):
    """Whole lines, in runs of `run` bytes over a `span`. `crowding` is for runs that share sets."""

    size: float
    run: float
    span: float
    crowding: float


def footprint(width: int, steps: Iterable[Step]) -> Footprint:
    run, apart = float(width), list[Step]()
    moving = (step for step in steps if step[0] and step[1] > 1)
    for stride, count in sorted(moving, key=lambda step: (step[0] < 0, step[0])):
        last, places = apart[-1] if apart else (0, 0)
        if not apart and 0 < stride <= max(run, LINE):
            run += stride * (count - 1)
        elif 0 < stride <= last * places and stride % last == 0:
            apart[-1] = last, places + stride // last * (count - 1)
        else:
            apart.append((stride, count))
    strides = [stride for stride, _ in apart if stride > 0]
    lines = max(run, LINE) + LINE / 2 * any(stride % LINE for stride in strides)
    crowding = max(1, gcd(_L1_WAY, *strides) / lines) if strides else 1
    span = run + sum(abs(stride) * (count - 1) for stride, count in apart)
    return Footprint(
        min(lines * prod(count for _, count in apart), max(span, lines)), run, span, crowding
    )


@dataclass
class Stream:
    """An access, with its footprint in each of its loops, the outermost first, and in none."""

    access: Access
    loops: tuple[Loop, ...]
    footprints: list[Footprint]
    presence: list[float]
    """The part of each loop's steps in which it runs, as a tail does in few."""
    shares: list[float]
    """Of each footprint, the part that is charged to it rather than to others of its buffer."""


class Traffic:
    """`working_set` has the bytes in one step of each loop, and under None in the whole region."""

    def __init__(self, blocks: Sequence[Block[Access]]) -> None:
        self.streams: dict[Access, Stream] = {}
        within: dict[tuple[Loop | None, bool, str], list[tuple[Stream, int]]] = defaultdict(list)
        for block in blocks:
            runs, loops = float(block.runs.mean()), block.loops
            presence = [
                min(1, runs / (loop.entries if i else 1) / prod(each.trips for each in loops[i:]))
                for i, loop in enumerate(loops)
            ] + [1]
            for access in block.accesses:
                if access.kind != "prefetch" and not access.in_registers:
                    levels = range(len(access.steps) + 1)
                    sizes = [
                        footprint(access.width, [access.rows, *access.steps[i:]]) for i in levels
                    ]
                    self.streams[access] = stream = Stream(
                        access, block.loops, sizes, presence, [1] * len(sizes)
                    )
                    for level, loop in zip(levels, (None, *block.loops), strict=False):
                        within[loop, True, access.buffer].append((stream, level))
                        if loop:
                            within[loop, False, access.buffer].append((stream, level - 1))
        self.working_set: dict[Loop | None, float] = defaultdict(float)
        self.crowded_set: dict[Loop | None, float] = defaultdict(float)
        self.buffers: dict[str, float] = {}
        for (loop, is_step, buffer), members in within.items():
            parts = [(s.access.start, s.presence[at], s.footprints[at]) for s, at in members]
            size, total = _union(parts), sum(share * part.size for _, share, part in parts)
            if is_step:
                self.working_set[loop] += size
                self.crowded_set[loop] += (
                    size / total * sum(n * p.size * p.crowding for _, n, p in parts)
                )
            if loop is None:
                self.buffers[buffer] = size
            for stream, level in members:
                stream.shares[level] = min(stream.shares[level], size / total)

    def fetched(self, access: Access, capacity: float, is_first: bool = False) -> float:
        """Bytes for each time that the access runs, if the cache has none of them at the start."""
        stream, sets = self.streams[access], self.crowded_set if is_first else self.working_set
        size = stream.footprints[-1].size * stream.shares[-1]
        for level, loop in reversed(list(enumerate(stream.loops))):
            once, kept = (
                stream.footprints[level].size * stream.shares[level],
                fits(sets[loop], capacity),
            )
            size = kept * min(once, size * loop.trips) + (1 - kept) * size * loop.trips
        return size / prod(loop.trips for loop in stream.loops)


def fits(size: float, capacity: float) -> float:
    """The share of a working set that stays in a cache."""
    return 1 / (1 + (size / (0.9 * capacity)) ** 4)


def _union(parts: Sequence[tuple[int, float, Footprint]]) -> float:
    """Of footprints, each with its start and its presence."""
    alike: dict[int, list[tuple[float, float]]] = defaultdict(list)
    for start, presence, part in parts:
        alike[start // _NEARBY].append((part.size, part.size * presence))
    sizes = [min(max(each)[0], sum(present for _, present in each)) for each in alike.values()]
    hull = max(start + part.span for start, _, part in parts) - min(start for start, *_ in parts)
    return max(min(sum(sizes), hull), *sizes)
