"""Timing, on kernels and a clock that are simulated."""

import itertools
import random
from types import SimpleNamespace

import pytest

from tilewright.problems import parse
from tilewright.tuner.measure import measurer, timing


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


def test_drift_cancels_against_the_baseline(clock):
    clock.slowdown = lambda now: 1 + now / 2
    for clock.now in (0.0, 10.0):
        found = timing.time_candidate(Kernel(clock, 1e-4), Kernel(clock, 1.1e-4), 1, False)
        assert found.speedup == pytest.approx(1.1, rel=0.01)


def test_a_burst_of_a_gpus_clock_is_not_its_time(clock):
    clock.slowdown = lambda now: 0.8 if now < 0.15 else 1
    (found,) = timing.time_finalists([Kernel(clock, 1e-4)], False, throttles=True)
    assert found.seconds == 1e-4


def test_a_slow_candidate_is_cut_short(clock):
    slow = Kernel(clock, 0.1)
    assert timing.time_candidate(slow, Kernel(clock, 0.01), 1, False).speedup == pytest.approx(0.1)
    assert slow.calls == 1


@pytest.mark.parametrize("seconds", [1e-4, 0.01])
@pytest.mark.parametrize("slower", [1, 2])
def test_no_stall_of_the_baseline_makes_a_leader(clock, seconds, slower):
    for first, length in itertools.product(range(8), (1, 2)):
        calls, baseline = itertools.count(), Kernel(clock, seconds)
        stalled, steady = range(first, first + length), baseline.time

        def time(count, cold, calls=calls, stalled=stalled, steady=steady):
            stall = 0.1 * (next(calls) in stalled)
            clock.now += stall
            return steady(count, cold) + stall / count

        baseline.time = time
        found = timing.time_candidate(Kernel(clock, slower * seconds), baseline, 1, False)
        assert found.speedup == pytest.approx(1 / slower)


def test_a_calm_machine_takes_less_timing_than_a_noisy_one(clock):
    rng, taken = random.Random(0), []
    for noise in (0, 0.3):
        clock.now, clock.slowdown = 0.0, lambda now, noise=noise: 1 + noise * rng.random()
        found = timing.time_candidate(Kernel(clock, 1e-4), Kernel(clock, 1.1e-4), 1, False)
        assert found.speedup == pytest.approx(1.1, rel=0.03)
        taken.append(clock.now)
    assert taken[0] < 0.02 < 0.1 < taken[1]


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


def test_finalists_are_timed_again_when_the_baseline_is_slower_than_it_has_been(monkeypatch):
    baselines = [2.0, 1.05, 0.5]
    pool = SimpleNamespace(call=lambda _: [timing.Timing(baselines.pop(0), 1, 0)])
    monkeypatch.setattr(measurer, "Pool", lambda *_: pool)
    batch = measurer.Batch(parse("matmul 2x2:2x2"), (), final=True, usual_seconds=1)
    assert measurer.Measurer(measurer.Setup())._calm_timings(batch, [None])[0].seconds == 1.05
