"""What trials say of a search: convergence, the model's skill, the knobs that mattered."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import xgboost

from tilewright.deploy.database.records import Trial


def convergence(trials: Iterable[Trial]) -> list[float]:
    """The best speedup after each trial, counting the default's 1 from the start."""
    return list(itertools.accumulate((trial.speedup or 0 for trial in trials), max, initial=1.0))[
        1:
    ]


def rank_correlation(xs: Sequence[float], ys: Sequence[float]) -> float | None:
    """Spearman's coefficient; None if there is too little to rank."""
    if len(xs) < 4 or len(set(xs)) == 1 or len(set(ys)) == 1:
        return None
    return float(np.corrcoef(_ranks(xs), _ranks(ys))[0, 1])


def _ranks(values: Sequence[float]) -> Sequence[float]:
    ordered = np.sort(values)
    middle = (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / 2
    return list(middle)


def knob_importance(tasks: Iterable[Sequence[Trial]]) -> list[tuple[str, float]]:
    """Each knob's share of what trees can explain of the speed within a task, greatest first."""
    configs, labels = [], list[float]()
    for trials in tasks:
        if working := [trial for trial in trials if trial.ok]:
            speeds = np.log([trial.speedup or 1 for trial in working])
            configs += [trial.config for trial in working]
            labels.extend(speeds - speeds.mean())
    if len(configs) < 4:
        return []
    knobs = sorted({name for config in configs for name in config})
    words = sorted({v for config in configs for v in config.values() if isinstance(v, str)})
    codes: dict[object, float] = {word: code for code, word in enumerate(words)} | {None: np.nan}
    rows = [[codes.get(config.get(knob), config.get(knob)) for knob in knobs] for config in configs]
    data = xgboost.DMatrix(np.array(rows, float), labels)
    booster = xgboost.train({"max_depth": 4, "nthread": 1, "verbosity": 0}, data, 30)
    scores = booster.get_score(importance_type="total_gain")
    gains = Counter(
        {knobs[int(column[1:])]: float(np.sum(gain)) for column, gain in scores.items()}
    )
    return [(knob, gain / sum(gains.values())) for knob, gain in gains.most_common()]
