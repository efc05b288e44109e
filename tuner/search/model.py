"""What a search expects of one problem's configs: the shipped model's times, and its own trials.

A Gaussian process learns from the trials how this problem and machine differ from the model. It
takes configs to err alike if their knobs are alike, and it knows where it has no evidence.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tilewright.runtime.config import Config
from tilewright.tuner.model.correction import Array, Correction, Features

# Standard deviations, of logarithms of times.
_EACH_KNOB, _NEARBY, _ALONE = 0.1, 0.08, 0.025
_SLOPE = 0.3
"""How far the true differences between configs may be from those that the model gives."""

_REACH = 3
"""So many changed knobs apart, configs hardly err alike."""

_OPTIMISM = 1.5
_SLOWEST = 1
_MOST_TRIALS = 160


class CostModel:
    """`expected` has the logarithm of each described config's time, or None if it has no model."""

    def __init__(self, correction: Correction) -> None:
        self._correction = correction
        self.expected: dict[Config, float | None] = {}

    def add(self, described: Mapping[Config, Features | None]) -> None:
        rows = {config: row for config, row in described.items() if row}
        self.expected |= dict.fromkeys(described)
        self.expected |= zip(rows, self._correction([*rows.values()]).tolist(), strict=True)

    def is_refused(self, config: Config) -> bool:
        return self.expected.get(config) == math.inf

    def belief(self, speedups: Mapping[Config, float], others: Sequence[Config]) -> "Belief":
        """About the tried and the `others`. A failed trial has a speedup of 0."""
        tried = sorted(speedups, key=lambda config: -speedups[config])[:_MOST_TRIALS]
        configs = list(dict.fromkeys([*tried, *others]))
        times = np.array([self.expected.get(config) for config in configs], float)
        is_known = np.isfinite(times)
        times[~is_known] = np.median(times[is_known]) if is_known.any() else 0
        belief = Belief(configs, np.minimum(times - times.min(), _SLOWEST), ~is_known)
        best = max([*speedups.values(), 1])
        for config in tried:
            belief.observe(config, min(math.log(best / (speedups[config] or 1e-9)), _SLOWEST))
        return belief


class Belief:
    """A normal distribution over the logarithms of some configs' times.

    It starts from their `expected` values, with far more doubt about those that are `guessed`.
    """

    def __init__(self, configs: Sequence[Config], expected: Array, guessed: Array) -> None:
        self._places = {config: place for place, config in enumerate(configs)}
        self._mean = expected.copy()
        distances = [*knob_distances(configs)] or [np.zeros((len(configs),) * 2)]
        alike = _EACH_KNOB**2 * np.mean([np.exp(-2 * each) for each in distances], 0)
        alike += _NEARBY**2 * np.exp(-np.sum(distances, 0) / _REACH)
        doubt = 1 + guessed
        self._covariance = (alike + _ALONE**2 * np.eye(len(configs))) * np.outer(doubt, doubt)
        self._covariance += 1 + _SLOPE**2 * np.outer(expected, expected)
        self._is_anchored = False

    def time(self, config: Config) -> float:
        return float(self._mean[self._places[config]])

    def promise(self, config: Config) -> float:
        """How fast it may well be. The greater, the more a trial of it is worth."""
        place = self._places[config]
        doubt = math.sqrt(max(self._covariance[place, place], 0)) if self._is_anchored else 0
        return _OPTIMISM * doubt - self.time(config)

    def observe(self, config: Config, time: float | None = None) -> None:
        """Without a time, a trial is under way: that leaves less to learn from configs like it."""
        place = self._places[config]
        time = self.time(config) if time is None else time
        column = self._covariance[place].copy()
        gain = column / (column[place] + (0.01 + 0.15 * max(time, 0)) ** 2)
        self._mean += gain * (time - self._mean[place])
        self._covariance -= np.outer(gain, column)
        self._is_anchored = True


def knob_distances(configs: Sequence[Config]) -> Iterator[Array]:
    """For each knob that varies, how unlike each pair of configs is in it, from 0 to 1."""
    for name in dict.fromkeys(name for config in configs for name in config):
        values = [config.get(name) for config in configs]
        codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
        if len(codes) > 1:
            places = np.array(
                [math.log2(abs(v) + 1) if isinstance(v, int) else -9 - 9 * codes[v] for v in codes]
            )
            between = 1 - np.exp(-1.5 * abs(places[:, None] - places), dtype=np.float32)
            rows = [codes[value] for value in values]
            yield between[rows][:, rows]
