"""Timing, on kernels and a clock that are simulated."""

import itertools
import random
from types import SimpleNamespace

import pytest

from tilewright.problems import parse
from tilewright.tuner import lab, timing


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, slowdown=lambda now: 1.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


class Kernel:
    def __init__(self, clock, seconds):
        self.clock, self.seconds, self.calls = clock, seconds, 0

    def time(self, calls, cold):
        seconds = self.seconds * self.clock.slowdown(self.clock.now)
        self.clock.now += calls * seconds
        self.calls += calls
        return seconds


@pytest.mark.parametrize("seconds", [2e-8, 1e-5, 2e-3, 0.05])
def test_a_steady_kernel_gets_its_time(clock, seconds):
    found = timing.time_candidate(Kernel(clock, seconds), Kernel(clock, 2 * seconds), 1, False)
    assert (found.seconds, found.speedup, found.spread) == (seconds, 2, 0)
    assert clock.now < 0.08 + 10 * seconds


def test_drift_cancels_against_the_yardstick(clock):
    clock.slowdown = lambda now: 1 + now / 2
    for clock.now in (0.0, 10.0):
        found = timing.time_candidate(Kernel(clock, 1e-4), Kernel(clock, 1.1e-4), 1, False)
        assert found.speedup == pytest.approx(1.1, rel=0.01)


def test_a_slow_candidate_is_cut_short(clock):
    slow = Kernel(clock, 0.1)
    assert timing.time_candidate(slow, Kernel(clock, 0.01), 1, False).speedup == pytest.approx(0.1)
    assert slow.calls == 1


@pytest.mark.parametrize("start", [0.0, 0.05, 0.1])
def test_a_busy_neighbour_does_not_pick_the_winner(clock, start):
    rng = random.Random(0)
    clock.slowdown = lambda now: rng.uniform(1, 3) if start < now < start + 0.25 else 1
    found = timing.time_finalists([Kernel(clock, t * 1e-4) for t in (1, 0.97, 0.95, 0.99)], False)
    assert [round(1 / each.speedup, 2) for each in found] == [1, 0.97, 0.95, 0.99]


def test_noise_that_lasts_shows_in_the_spread(clock):
    factors = itertools.cycle([1, 1.5, 2, 1.2, 1.7])
    clock.slowdown = lambda now: next(factors)
    [found] = timing.time_finalists([Kernel(clock, 0.006)], False)
    assert found.spread > 0.2


def test_finalists_are_timed_again_when_the_yardstick_is_slower_than_it_has_been(monkeypatch):
    yardsticks = [2.0, 1.05, 0.5]
    pool = SimpleNamespace(call=lambda _: [timing.Timing(yardsticks.pop(0), 1, 0)])
    monkeypatch.setattr(lab, "Pool", lambda *_: pool)
    batch = lab.Batch(parse("matmul 2x2:2x2"), (), final=True, usual_seconds=1)
    assert lab.Lab(lab.Setup())._calm_timings(batch, [None])[0].seconds == 1.05
