"""How well the cost model ranks configs, and how soon a search nears the best, on recorded trials.

    python benchmarks/tuner_search.py problems    # each training problem, by trees that lack it
    python benchmarks/tuner_search.py machines    # each machine, by trees that lack it
    python benchmarks/tuner_search.py train       # write logs/corrections
    python benchmarks/tuner_search.py held-out    # the shipped trees, on tables that they lack

Judge a change by the first two, and leave the last for the end. Nothing is timed, and no GPU is
needed. The first run finds every config's features, in about 0.1 s each, and caches them.
"""

import argparse
import json
import random
from collections import defaultdict
from collections.abc import Iterator
from statistics import geometric_mean, median

import numpy as np
from tuner_tables import ROOT, Table, machine_in

from tilewright.deploy.database.records import Task, Trial
from tilewright.runtime.config import Config
from tilewright.tuner.model.correction import FOLDER, Correction, shipped
from tilewright.tuner.report.analysis import rank_correlation
from tilewright.tuner.search.model import CostModel, knob_distances
from tilewright.tuner.search.priors import shipped_logs
from tilewright.tuner.search.search import Search
from tilewright.tuner.search.tasks import BATCH

METHODS = "search", "model off", "random"
NEAR, HARD = 1.03, 1.10
FOLDS, LEAST_TRIALS, NEIGHBOURS = 5, 8, 10


class RecordedSpace:
    """One schedule's configs in a table. A config's neighbours are those with the nearest knobs."""

    def __init__(self, name: str, table: Table) -> None:
        self.name, self.configs = name, [c for c in table.speedups if c["schedule"] == name]
        distances = sum(knob_distances(self.configs), np.zeros((len(self.configs),) * 2))
        self._nearest = {
            config: [self.configs[i] for i in row.argsort(kind="stable")[1:]]
            for config, row in zip(self.configs, distances, strict=True)
        }

    def default(self) -> Config:
        return self.configs[0]

    def sample(self, rng: random.Random) -> Config:
        return rng.choice(self.configs)

    def neighbours(self, config: Config) -> list[Config]:
        return self._nearest[config][:NEIGHBOURS]

    def mutant(self, config: Config, rng: random.Random, changes: int) -> Config:
        return rng.choice(self._nearest[config][: changes * NEIGHBOURS] or [config])

    def nearest(self, wanted: dict) -> Config:
        return max(self.configs, key=lambda c: sum(c[k] == v for k, v in wanted.items()))


def searched(table: Table, correction: Correction | None, seed: int) -> Iterator[Config]:
    """The tuner's own search, in its batches, and with no hints."""
    spaces = [RecordedSpace(n, table) for n in dict.fromkeys(c["schedule"] for c in table.speedups)]
    model = correction and CostModel(correction)
    search = Search(None, Task(table.text, table.machine), model, seed, spaces)
    while True:
        while survey := search.survey(BATCH):
            model.add({config: table.features[config] for config in survey})
        if not (configs := search.propose(BATCH)):
            return
        yield from configs
        for config in configs:
            speedup = table.speedups[config]
            search.trials[config] = Trial(config, 0, seconds=1 / speedup, speedup=speedup)
        search.pending.clear()


def shuffled(table: Table, seed: int) -> list[Config]:
    """Random search also starts from the default."""
    default, *others = table.speedups
    return [default, *random.Random(f"{seed} {table.text}").sample(others, len(others))]


def judged(table: Table, correction: Correction, seeds: int) -> dict:
    speedups, rows = np.array([*table.speedups.values()]), table.rows
    times, best = correction(rows), speedups.max()
    result = {
        "estimate": rank_correlation([-row["cycles"] for row in rows], speedups) or 0,
        "corrected": rank_correlation(-times, speedups) or 0,
        "first choice": speedups[times.argmin()],
    }
    if best > HARD and table.is_drawn:
        runs = {
            "search": lambda seed: searched(table, correction, seed),
            "model off": lambda seed: searched(table, None, seed),
            "random": lambda seed: shuffled(table, seed),
        }
        for method, run in runs.items():
            near = ((table.speedups[c] * NEAR >= best for c in run(seed)) for seed in range(seeds))
            counts = ((n for n, is_near in enumerate(each, 1) if is_near) for each in near)
            result[method] = [next(each, len(rows)) for each in counts]
    return result


def training() -> list[Table]:
    """The tables for training, and the problems of the shipped logs that have enough trials."""
    logged: dict[tuple, dict[Config, float]] = defaultdict(dict)
    records = (json.loads(line) for path in shipped_logs() for line in path.open())
    for record in sorted(records, key=lambda record: record.get("speedup") != 1):
        if record.get("speedup") and not record.keys() & {"cold_cache", "instances", "in_context"}:
            speedups = logged[record["problem"], machine_in(record)]
            speedups.setdefault(Config(record["config"]), record["speedup"])
    tables = [
        Table(*key, found, False) for key, found in logged.items() if len(found) >= LEAST_TRIALS
    ]
    for table in tables:  # A composite kernel has no features.
        table.speedups = {c: n for c, n in table.speedups.items() if table.features[c]}
    return tables + recorded("training")


def recorded(kind: str) -> list[Table]:
    paths = sorted(ROOT.glob(f"*/tables/{kind}-*.jsonl"))
    return [Table.parsed(line) for path in paths for line in path.open()]


def learned(tables: list[Table]) -> Correction:
    times = ([1 / speedup for speedup in table.speedups.values()] for table in tables)
    return Correction.learned([(t.rows, next(times)) for t in tables])


def by_backend(tables: list[Table]) -> dict[str, list[Table]]:
    names = dict.fromkeys(table.machine.target.backend.name for table in tables)
    return {n: [table for table in tables if table.machine.target.backend.name == n] for n in names}


def left_out(what: str) -> Iterator[tuple[Table, Correction]]:
    """Each table, with trees that have seen nothing of its machine, or no problem of its shape."""
    for tables in by_backend(training()).values():
        shapes = sorted({table.text.split()[-1] for table in tables})
        folds = [
            t.machine.model if what == "machines" else shapes.index(t.text.split()[-1]) % FOLDS
            for t in tables
        ]
        for fold in dict.fromkeys(folds):
            trees = learned([t for t, own in zip(tables, folds, strict=True) if own != fold])
            yield from ((t, trees) for t, own in zip(tables, folds, strict=True) if own == fold)


def summary(name: str, results: list[dict]) -> str:
    estimate, corrected = (median(r[key] for r in results) for key in ("estimate", "corrected"))
    first = geometric_mean(r["first choice"] for r in results)
    line = f"{name[:44]:44}{len(results):4}{estimate:10.2f}{corrected:10.2f}{first:7.2f}x"
    if hard := [result for result in results if "search" in result]:
        line += f"{len(hard):6}"
        for method in METHODS:
            needed = [trials for result in hard for trials in result[method]]
            line += f"{median(needed):7g} ({np.mean(needed):4.1f})"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=["problems", "machines", "train", "held-out"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--each", action="store_true", help="also print a line for each table")
    options = parser.parse_args()
    if options.command == "train":
        for backend, tables in by_backend(training()).items():
            learned(tables).save(FOLDER / f"{backend}.json")
        return
    held = ((table, shipped(table.machine.target.backend.name)) for table in recorded("held-out"))
    groups = defaultdict(list)
    print("Median rank correlation before any trial; the model's first choice over the default;")
    print("median (mean) trials to within 3% of the best, where the default is over 10% off it.")
    methods = "".join(f"{method:>14}" for method in METHODS)
    print(f"{'':42}tables  estimate corrected   first  hard{methods}")
    for table, trees in held if options.command == "held-out" else left_out(options.command):
        result = judged(table, trees, options.seeds)
        written = any(config["schedule"] == "written" for config in table.speedups)
        groups[f"{'written' if written else 'built-in'}, {table.machine.model}"].append(result)
        if options.each:
            print(summary(f"{table.text.split()[0]} {table.text.split()[-1]}", [result]))
    groups["all"] = [result for results in groups.values() for result in results]
    print(*(summary(*group) for group in groups.items()), sep="\n")


if __name__ == "__main__":
    main()
