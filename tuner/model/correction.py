"""Boosted trees that correct the estimate of a program's cycles, from its other features.

XGBoost grows them. They ship as plain arrays, one file for each back end, in `logs/corrections`.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Features: TypeAlias = dict[str, float]
"""`cycles` is the logarithm of an analytical estimate, and the others say how that came about."""

FOLDER = Path(str(files("tilewright.logs")), "corrections")

_DEPTH, _DECIMALS = 4, 3
_ROUNDS = 250
_SETTINGS = {
    "eta": 0.04, "max_depth": _DEPTH, "lambda": 10, "min_child_weight": 4, "subsample": 0.7,
    "colsample_bynode": 0.3, "max_bin": 64, "base_score": 0, "nthread": 1, "verbosity": 0,
}  # fmt: skip
_FOCUS = 2
"""A config counts by this power of its share of the best speed."""

_OUTLIER = 0.2


@dataclass(frozen=True)
class Correction:
    """Each row is a full tree, by levels: a split's column and threshold, and then its leaves."""

    names: list[str]
    columns: Array
    thresholds: Array
    leaves: Array

    def __call__(self, rows: Sequence[Features]) -> Array:
        """The logarithms of their times, up to a constant for each problem."""
        values, trees = _matrix(rows, self.names), np.arange(len(self.leaves))
        nodes = np.zeros((len(rows), len(trees)), int)
        for _ in range(_DEPTH):
            tested = np.take_along_axis(values, self.columns[trees, nodes], 1)
            nodes = 2 * nodes + 1 + (tested >= self.thresholds[trees, nodes])
        change = self.leaves[trees, nodes - self.columns.shape[1]].sum(1)
        return np.asarray(change + [row["cycles"] for row in rows])

    def save(self, path: Path) -> None:
        fields = {name: np.asarray(value).tolist() for name, value in vars(self).items()}
        path.write_text(json.dumps(fields, separators=(",", ":")) + "\n")

    @classmethod
    def learned(cls, problems: Sequence[tuple[Sequence[Features], Sequence[float]]]) -> Self:
        """From the features and the times of some configs of each problem.

        The loss is the error in the ratio of each pair of a problem's times, and is greatest for
        pairs of fast configs. So no tree is spent on a machine's speed, or on slow against slower.
        """
        import xgboost

        rows = [row for described, _ in problems for row in described]
        group = np.repeat(range(len(problems)), [len(times) for _, times in problems])
        losses = np.concatenate([np.log(np.divide(times, min(times))) for _, times in problems])
        weights = np.exp(-_FOCUS * losses) + 0.05
        wanted = losses - [row["cycles"] for row in rows]

        def pairwise(predicted: Array, _: object) -> tuple[Array, Array]:
            errors = predicted - wanted
            errors -= (np.bincount(group, weights * errors) / np.bincount(group, weights))[group]
            return weights * errors.clip(-_OUTLIER, _OUTLIER), weights

        names = sorted({name for row in rows for name in row})
        data = xgboost.DMatrix(_matrix(rows, names), nthread=1)
        dumps = xgboost.train(_SETTINGS, data, _ROUNDS, obj=pairwise).get_dump(dump_format="json")
        trees = [_levels(json.loads(dump)) for dump in dumps]
        return cls(names, *(np.array(part) for part in zip(*trees, strict=True)))


@cache
def shipped(backend: str) -> Correction | None:
    if not (path := FOLDER / f"{backend}.json").exists():
        return None
    names, *arrays = json.loads(path.read_text()).values()
    return Correction(names, *map(np.array, arrays))


def _matrix(rows: Sequence[Features], names: Sequence[str]) -> Array:
    values = [[row.get(name, 0) for name in names] for row in rows]
    return np.array(values, float).reshape(len(rows), len(names)).round(_DECIMALS)


def _levels(root: dict[str, Any]) -> tuple[list[int], list[float], list[float]]:
    """One of XGBoost's trees made full: a leaf that comes early is both of its own children."""
    nodes = [root]
    for parent in range(2**_DEPTH - 1):
        nodes += nodes[parent].get("children", [nodes[parent]] * 2)
    splits, leaves = nodes[: 2**_DEPTH - 1], nodes[2**_DEPTH - 1 :]
    return (
        [int(node.get("split", "f0")[1:]) for node in splits],
        [round(node.get("split_condition", 0), _DECIMALS) for node in splits],
        [round(node["leaf"], 4) for node in leaves],
    )
