"""Timing on a machine that is doing other things.

Kernels take turns in rounds of a few milliseconds, within which a neighbour slows them all alike.
So a speedup is the median of the rounds' ratios, and timing goes on until that is sure enough.
Interference only ever adds time, so the baseline's own time is the lower quartile of its samples.
But a GPU under load moves its clock both ways, so there the finalists' is a median of more.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.tuner.measure.device import Runner

_SAMPLE_SECONDS = 0.001
_WARM_UP_BELOW = 0.005
"""Longer calls are not slowed by what another kernel left in the caches."""

_TRIAL_SECONDS = 0.2
_TRIAL_DOUBT = 0.008
_FINALIST_SECONDS = 0.06
_FINALIST_DOUBT = 0.004
_PATIENCE = 3
"""How many times longer finalists, and a new leader, are timed while in doubt."""

_THROTTLED_SECONDS, _THROTTLED_SAMPLE = 0.35, 0.005
"""Between shorter samples, a busy host would let the GPU rest, and its clock rise."""

_SURE_AFTER = 6
"""One stall can sway the median of fewer rounds, so until then the fastest samples count."""


@dataclass(frozen=True)
class Timing:
    """`speedup` is over the baseline, and `spread` the interquartile range over the median."""

    seconds: float
    speedup: float
    spread: float


class Samples:
    def __init__(self, runner: Runner, cold: bool, least_seconds: float = 0) -> None:
        self._runner, self._cold = runner, cold
        self._calls = 1
        if least_seconds:
            self._calls = math.ceil(least_seconds / max(runner.time(1, cold), 1e-6))
        self.values: list[float] = []

    def take(self) -> None:
        if not self.values:
            seconds = self._runner.time(self._calls, self._cold)
            if seconds >= _WARM_UP_BELOW or self._cold:
                self.values.append(seconds)
                return
            while seconds * self._calls < _SAMPLE_SECONDS / 2 and self._calls < 100_000:
                self._calls = math.ceil(_SAMPLE_SECONDS / max(seconds, 1e-8))
                seconds = self._runner.time(self._calls, self._cold)
        elif min(self.values) < _WARM_UP_BELOW and not self._cold:
            self._runner.time(1, self._cold)
        self.values.append(max(self._runner.time(self._calls, self._cold), 1e-10))

    def speedup(self, baseline: "Samples") -> tuple[float, float]:
        """The median ratio, and its doubt: a standard error, as a share of it."""
        ratios = [theirs / ours for theirs, ours in zip(baseline.values, self.values, strict=True)]
        if len(ratios) < _SURE_AFTER:
            return min(baseline.values) / min(self.values), math.log(max(ratios) / min(ratios))
        return statistics.median(ratios), _spread(ratios) / math.sqrt(len(ratios))

    def is_settled(self, baseline: "Samples", to_beat: float, tolerance: float) -> bool:
        """The further it is behind, the less its exact speedup matters."""
        speedup, doubt = self.speedup(baseline)
        return doubt <= max(tolerance, math.log(to_beat / speedup) / 6)

    def against(self, baseline: "Samples", throttles: bool = False) -> Timing:
        (speedup, _), values = self.speedup(baseline), baseline.values
        seconds = statistics.median(values) if throttles else _quartiles(values)[0]
        return Timing(seconds / speedup, speedup, _spread(self.values))


def time_candidate(candidate: Runner, baseline: Runner, to_beat: float, cold: bool) -> Timing:
    """A quick timing, cut short once the speedup is plainly below `to_beat`."""
    ours, theirs = Samples(candidate, cold), Samples(baseline, cold)

    def enough(seconds: float) -> bool:
        rounds, (speedup, _) = len(ours.values), ours.speedup(theirs)
        if rounds < 3:
            return speedup < (0.4, 0.6)[rounds - 1] * to_beat
        limit = _TRIAL_SECONDS * (_PATIENCE if speedup > to_beat else 1)
        return seconds >= limit or ours.is_settled(theirs, to_beat, _TRIAL_DOUBT)

    _alternate([ours, theirs], enough)
    return ours.against(theirs)


def time_finalists(
    runners: Sequence[Runner], cold: bool, effort: float = 1, throttles: bool = False
) -> list[Timing]:
    """A careful timing of each. The first is the baseline."""
    samples = [Samples(runner, cold, _THROTTLED_SAMPLE * throttles) for runner in runners]
    baseline, usual = samples[0], effort * _FINALIST_SECONDS * len(runners)
    least = max(usual, effort * _THROTTLED_SECONDS * throttles)

    def enough(seconds: float) -> bool:
        if seconds < least or len(baseline.values) < 5:
            return False
        best = max(each.speedup(baseline)[0] for each in samples)
        settled = all(each.is_settled(baseline, best, _FINALIST_DOUBT) for each in samples)
        return settled or seconds >= _PATIENCE * usual

    _alternate(samples, enough)
    return [each.against(baseline, throttles) for each in samples]


def _alternate(samples: list[Samples], enough: Callable[[float], bool]) -> None:
    """Rounds that each kernel starts in turn, until the seconds that they have taken are enough."""
    start, turn = time.perf_counter(), 0
    while not (turn and enough(time.perf_counter() - start)):
        first, turn = turn % len(samples), turn + 1
        for each in samples[first:] + samples[:first]:
            each.take()


def _quartiles(values: Sequence[float]) -> tuple[float, float]:
    ordered, place = sorted(values), (len(values) - 1) // 4
    return ordered[place], ordered[-1 - place]


def _spread(values: Sequence[float]) -> float:
    lower, upper = _quartiles(values)
    return (upper - lower) / statistics.median(values)
