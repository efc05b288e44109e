"""Timing on a machine that is doing other things.

Kernels are timed in alternation, so that drift moves them together. Interference only ever adds
time, so a kernel's time is the lower quartile of its samples.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.tuner.device import Runner

_SAMPLE_SECONDS = 0.001
_WARM_UP_BELOW = 0.005
"""Longer calls are not slowed by what another kernel left in the caches."""

_TRIAL_SECONDS = 0.04
_FINALIST_SECONDS = 0.06
_PATIENCE = 3
"""How many times longer to go on while the samples are disturbed."""

_CALM_SPREAD = 0.08


@dataclass(frozen=True)
class Timing:
    """`speedup` is over the yardstick, and `spread` the interquartile range over the median."""

    seconds: float
    speedup: float
    spread: float


class Samples:
    def __init__(self, runner: Runner, cold: bool) -> None:
        self._runner, self._cold = runner, cold
        self._calls = 1
        self.values: list[float] = []

    def take(self) -> None:
        if not self.values:
            seconds = self._runner.time(1, self._cold)
            if seconds >= _WARM_UP_BELOW or self._cold:
                self.values.append(seconds)
                return
            while seconds * self._calls < _SAMPLE_SECONDS / 2 and self._calls < 100_000:
                self._calls = math.ceil(_SAMPLE_SECONDS / max(seconds, 1e-8))
                seconds = self._runner.time(self._calls, self._cold)
        elif self.seconds < _WARM_UP_BELOW and not self._cold:
            self._runner.time(1, self._cold)
        self.values.append(max(self._runner.time(self._calls, self._cold), 1e-10))

    def quartile(self, which: int) -> float:
        return sorted(self.values)[which * (len(self.values) - 1) // 4]

    @property
    def seconds(self) -> float:
        return self.quartile(1)

    @property
    def spread(self) -> float:
        upper = sorted(self.values)[-1 - (len(self.values) - 1) // 4]
        return (upper - self.seconds) / self.quartile(2)

    def against(self, yardstick: "Samples") -> Timing:
        return Timing(self.seconds, yardstick.seconds / self.seconds, self.spread)


def time_candidate(candidate: Runner, yardstick: Runner, to_beat: float, cold: bool) -> Timing:
    """A quick timing, cut short once the speedup is plainly below `to_beat`."""
    ours, theirs = Samples(candidate, cold), Samples(yardstick, cold)

    def hopeless() -> bool:
        margin = (0.4, 0.75, 0.85)[min(len(ours.values), 3) - 1]
        return theirs.seconds / min(ours.values) < margin * to_beat

    _alternate([ours, theirs], 3, _TRIAL_SECONDS, hopeless)
    return ours.against(theirs)


def time_finalists(runners: Sequence[Runner], cold: bool, effort: float = 1) -> list[Timing]:
    """A careful timing of each. The first is the yardstick."""
    samples = [Samples(runner, cold) for runner in runners]
    _alternate(samples, 5, effort * _FINALIST_SECONDS * len(runners), lambda: False)
    return [each.against(samples[0]) for each in samples]


def _alternate(
    samples: list[Samples], least_rounds: int, seconds: float, give_up: Callable[[], bool]
) -> None:
    start, rounds = time.perf_counter(), 0
    while True:
        turn = rounds % len(samples)
        for each in samples[turn:] + samples[:turn]:
            each.take()
        rounds += 1
        calm = all(each.spread <= _CALM_SPREAD for each in samples)
        enough = seconds if calm else _PATIENCE * seconds
        if give_up() or (rounds >= least_rounds and time.perf_counter() - start >= enough):
            return
