"""The cost model: boosted trees that predict a config's gain over its problem's default.

General trees learn from every problem that is known. A few more then correct them from the trials
of the problem in hand, which is quick enough to do before each batch.
"""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import xgboost
from numpy.typing import NDArray

from tilewright.tuner.search.features import Row

Examples = list[tuple[Row, float]]
"""The trials of one task, each with its speedup, which is 0 for a failure."""

Scores = NDArray[np.float32]

_MOST_EXAMPLES = 8000
_MOST_NEWS = 150
_SLOWEST = 0.3
_LINEAR_WITHIN = 0.1
_SETTINGS = {"base_score": 0, "max_bin": 64, "nthread": 1, "verbosity": 0}
_GENERAL = {
    "rounds": 130,
    "eta": 0.07,
    "max_depth": 8,
    "lambda": 10,
    "subsample": 0.7,
    "colsample_bynode": 0.15,
}
_LOCAL = {"rounds": 30, "eta": 0.1, "max_depth": 4, "lambda": 1, "colsample_bynode": 0.08}


class _Trees:
    def __init__(self, rows: Sequence[Row], gains: Scores, settings: dict[str, float]) -> None:
        self._columns = sorted({name for row in rows for name in row})
        data, settings = self._matrix(rows), _SETTINGS | settings
        data.set_label(gains)
        rounds = settings.pop("rounds")
        self._booster = xgboost.train(settings, data, rounds)

    def score(self, rows: Sequence[Row]) -> Scores:
        return np.asarray(self._booster.predict(self._matrix(rows)))

    def _matrix(self, rows: Sequence[Row]) -> xgboost.DMatrix:
        values = np.array([[row.get(name, 0) for name in self._columns] for row in rows], float)
        return xgboost.DMatrix(values.clip(-1e30, 1e30), nthread=1)


def _gains(examples: Examples) -> Scores:
    """Log speedups, squashed so that the trees are not spent on telling slow from slower."""
    logs = np.log(np.array([speedup for _, speedup in examples]).clip(_SLOWEST))
    return np.asarray(_LINEAR_WITHIN * np.arcsinh(logs / _LINEAR_WITHIN), np.float32)


class CostModel:
    def __init__(self) -> None:
        self._groups: dict[Hashable, Examples] = {}
        self._general: _Trees | None = None
        self._news = 0

    def learn(self, task: Hashable, examples: Examples) -> None:
        """Take these as all that is known of a task. The latest tasks count if there are many."""
        earlier = self._groups.pop(task, [])
        if len(examples) > 1:
            self._groups[task] = examples
            self._news += max(0, len(examples) - len(earlier))

    def scorer(self, task: Hashable) -> Callable[[Sequence[Row]], Scores] | None:
        """What scores a task's configs, the higher the faster. None while nothing is known."""
        self._refresh()
        general, own = self._general, self._groups.get(task)
        if general is None:
            return None
        if own is None:
            return general.score
        tried = [row for row, _ in own]
        errors = _gains(own) - general.score(tried)
        local = _Trees(tried, errors - errors.mean(), _LOCAL)
        return lambda rows: general.score(rows) + local.score(rows)

    def _refresh(self) -> None:
        """Train the general trees again once there is enough news to be worth the time."""
        known = sum(map(len, self._groups.values()))
        if self._news > min(known / 5, _MOST_NEWS):
            examples = [each for group in self._groups.values() for each in group][-_MOST_EXAMPLES:]
            self._general = _Trees([row for row, _ in examples], _gains(examples), _GENERAL)
            self._news = 0
