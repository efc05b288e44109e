"""The searches that only whole calls can judge: a network's own knobs, and its kernels in place."""

import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import pairwise
from typing import Any

import numpy as np

from tilewright.problems.errors import InputError
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.cpu.sharing import DivisibleSpace, divided
from tilewright.schedules.registry import space_of
from tilewright.tuner.network.moves import Move, Moves
from tilewright.tuner.network.timer import NetworkTimer, Variant

GoesOn = Callable[[], bool]
"""Whether there is budget for one more comparison."""

_GAIN = 1.015
"""Of the steps that a change touches. It must be seen twice."""
_LOSSES = 3
"""A kind of choice is given up once it has lost so many times more than it has won."""
_LEAST_SHARE = 0.003
_WAYS = ("rows", "columns")


def arrange(timer: NetworkTimer, start: Variant, goes_on: GoesOn) -> Variant:
    """Try the other values of the network's knobs, the longest kernels' first."""
    knobs, usual = timer.network.knobs, Variant({}, {})
    if not (knobs and goes_on() and (times := timer.replay(usual))):
        return start
    shares, kernels = _shares(timer.steps(usual), times[0], times[0]), list(timer.network.kernels)
    best, losses = start, Counter[object]()
    for name in sorted(knobs, key=lambda name: -shares[kernels[_position(name)]]):
        kernel = kernels[_position(name)]
        for turn, value in enumerate(knobs[name]):
            kind = kernel.driver, name.partition("_")[0], value if isinstance(value, str) else turn
            if value == best.choices.get(name, knobs[name][0]) or losses[kind] >= _LOSSES:
                continue
            if shares[kernel] < _LEAST_SHARE or not goes_on():
                return best
            rival, wins = Variant({**best.choices, name: value}, best.kernels), False
            with suppress(InputError):  # A kernel may not take that layout.
                wins = all(_speedup(timer, best, rival) > _GAIN for _ in range(2))
            best, losses[kind] = rival if wins else best, losses[kind] + (-1 if wins else 1)
    return best


def refine(
    timer: NetworkTimer,
    start: Variant,
    known: Mapping[Problem, Sequence[Config]],
    goes_on: GoesOn,
    rng: random.Random,
) -> Variant:
    """Change many kernels at once, no two of them neighbours, and judge each with its successor.

    Those that are slower here than untuned go back to that. Next all divide their work alike, so
    that a thread reads what it wrote. Then each tries the configs that are `known` to be good, the
    other divisions, and its own neighbours in its space.
    """
    steps = timer.steps(start)
    best = {k: start.kernels.get(k) or timer.default(k) for k in dict.fromkeys(steps)}

    def variant(changes: Mapping[Problem, Config]) -> Variant:
        return Variant(start.choices, best | dict(changes))

    if not (goes_on() and (times := timer.replay(Variant(start.choices, {}), variant({})))):
        return start
    shares, tuned = (_shares(steps, each, times[0]) for each in times)
    best = {k: c if tuned[k] < shares[k] else timer.default(k) for k, c in best.items()}
    for way in _WAYS:
        alike = {k: new for k, c in best.items() if (new := _divided(timer, k, c, way)) != c}
        if not (alike and goes_on()):
            continue
        if all(_speedup(timer, variant({}), variant(alike)) > _GAIN for _ in range(2)):
            best |= {k: c for k, c in alike.items() if timer.passes(k, c)}

    queues = {
        k: [*known.get(k, ()), timer.default(k), *(_divided(timer, k, c, way) for way in _WAYS)]
        for k, c in best.items()
        if shares[k] >= _LEAST_SHARE
    }
    tried, moves = {k: {c} for k, c in best.items()}, Moves(rng)

    def candidate(kernel: Problem) -> tuple[Move, Config] | None:
        config = next((c for c in queues[kernel] if c not in tried[kernel]), None)
        space = space_of(kernel, timer.machine, best[kernel])
        return ((), config) if config else moves.next(space, best[kernel], tried[kernel])

    beside = {pair for a, b in pairwise(steps) for pair in ((a, b), (b, a))}
    while queues and goes_on():
        changes: dict[Problem, Config] = {}
        made: dict[Problem, Move] = {}
        ranked = sorted(queues, key=lambda k: len(tried[k]) / shares[k])
        for kernel in ranked[: 1 + len(ranked) // 2]:
            if any((kernel, other) in beside for other in changes):
                continue
            if found := candidate(kernel):
                made[kernel], changes[kernel] = found
                tried[kernel].add(changes[kernel])
            else:
                del queues[kernel]
        changes = {kernel: changes[kernel] for kernel in timer.build(changes.items())}
        for _ in range(2):
            times = timer.replay(variant({}), variant(changes)) if changes else None
            gains = {kernel: _gain(steps, kernel, *times) for kernel in changes} if times else {}
            for kernel, gain in gains.items():
                moves.learn(made[kernel], gain)
            changes = {k: changes[k] for k, gain in gains.items() if gain > _GAIN - 1}
        best |= {k: c for k, c in changes.items() if timer.passes(k, c)}
    return variant({})


def _position(knob: str) -> int:
    return int(knob.rpartition("_")[2])


def _shares(steps: Sequence[Problem], seconds: Any, whole: Any) -> dict[Problem, float]:
    """Each kernel's time, as a share of the `whole`'s."""
    each, shares = np.median(seconds, axis=0), dict.fromkeys(steps, 0.0)
    for kernel, share in zip(steps, (each / np.median(whole.sum(1))).tolist(), strict=True):
        shares[kernel] += share
    return shares


def _divided(timer: NetworkTimer, kernel: Problem, config: Config, way: str) -> Config:
    space = space_of(kernel, timer.machine, config)
    return divided(space, config, way) if isinstance(space, DivisibleSpace) else config


def _gain(steps: Sequence[Problem], kernel: Problem, before: Any, after: Any) -> float:
    """What its steps and their successors save, as a share of its own time."""
    own = np.array([step == kernel for step in steps])
    touched = own | np.roll(own, 1)
    saved = np.median(before[:, touched].sum(1) - after[:, touched].sum(1))
    return float(saved / np.median(before[:, own].sum(1)))


def _speedup(timer: NetworkTimer, old: Variant, new: Variant) -> float:
    """Over the steps that differ and those just after, since the others would only add noise."""
    sides = [[(k, v.kernels.get(k)) for k in timer.steps(v)] for v in (old, new)]
    if sides[0] == sides[1] or not (times := timer.replay(old, new)):
        return 1.0
    touched = [np.ones(len(side), bool) for side in sides]
    for *starts, size in SequenceMatcher(
        None, sides[0], sides[1], autojunk=False
    ).get_matching_blocks():
        for mask, start in zip(touched, starts, strict=True):
            mask[start + any(starts) : start + size] = False
    before, after = (each[:, mask].sum(1) for each, mask in zip(times, touched, strict=True))
    return float(np.median(before / after))
