"""The cost model: boosted trees that rank the configs of a problem.

General trees learn from every problem that is known. A few more then correct them from the trials
of the problem in hand, which is quick enough to do before each batch.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import xgboost
from numpy.typing import NDArray

from tilewright.tuner.features import Row

Examples = list[tuple[Row, float]]
"""The trials of one task, each with its speedup, which is 0 for a failure."""

Scores = NDArray[np.float32]

_MOST_EXAMPLES = 8000
_MOST_NEWS = 150
_LEVELS = 31
_GRADE = 0.03
_SETTINGS = {
    "objective": "rank:pairwise",
    "lambdarank_pair_method": "mean",
    "lambdarank_num_pair_per_sample": 6,
    "lambdarank_normalization": False,
    "base_score": 0,
    "max_bin": 64,
    "colsample_bytree": 0.3,
    "nthread": 1,
    "verbosity": 0,
}
_GENERAL = {"max_depth": 6, "eta": 0.1, "lambda": 10, "rounds": 120}
_LOCAL = {"max_depth": 3, "eta": 0.15, "min_child_weight": 0.2, "lambda": 3, "rounds": 30}


class _Trees:
    def __init__(
        self, groups: Sequence[Examples], settings: dict[str, Any], start: Scores | None = None
    ) -> None:
        rows = [row for group in groups for row, _ in group]
        self._columns = sorted({name for row in rows for name in row})
        data = self._matrix(rows, start)
        data.set_info(
            label=np.concatenate([_relevance(group) for group in groups]),
            group=[len(group) for group in groups],
        )
        settings = _SETTINGS | settings
        rounds = settings.pop("rounds")
        self._booster = xgboost.train(settings, data, rounds)

    def score(self, rows: Sequence[Row], start: Scores | None = None) -> Scores:
        return np.asarray(self._booster.predict(self._matrix(rows, start), output_margin=True))

    def _matrix(self, rows: Sequence[Row], start: Scores | None) -> xgboost.DMatrix:
        values = np.array([[row.get(name, 0) for name in self._columns] for row in rows], float)
        return xgboost.DMatrix(values.clip(-1e30, 1e30), base_margin=start, nthread=1)


def _relevance(group: Examples) -> Scores:
    """Grades down from the best. Trials within noise of each other share one, and teach nothing."""
    speedups = np.array([speedup for _, speedup in group]).clip(1e-9)
    steps = np.rint(np.log(speedups.max() / speedups) / _GRADE)
    return np.asarray((_LEVELS - steps).clip(0), np.float32)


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
        local = _Trees([own], _LOCAL, general.score([row for row, _ in own]))
        return lambda rows: local.score(rows, general.score(rows))

    def _refresh(self) -> None:
        """Train the general trees again once there is enough news to be worth the time."""
        known = sum(map(len, self._groups.values()))
        if self._news > min(known / 5, _MOST_NEWS):
            groups, room = [], _MOST_EXAMPLES
            for group in reversed(self._groups.values()):
                if room > 0:
                    groups.append(group)
                    room -= len(group)
            self._general, self._news = _Trees(groups, _GENERAL), 0
