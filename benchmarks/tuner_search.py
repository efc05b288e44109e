"""How soon the search nears the best config of problems that its model has never seen.

    python benchmarks/tuner_search.py [--db search.db]

It races the search, the search with the model off, and random sampling. The best is that of one
long search and of all the runs, timed again; a run's own is the best of those that it has had in
the lead, timed again likewise. Timings are kept in the database, so that a config
is measured once however many runs ask for it, and a stopped benchmark goes on where it was.
"""

import argparse
import copy
import random
import tempfile
from itertools import accumulate
from pathlib import Path
from statistics import geometric_mean, median

from tuner_common import logs_without, retime

from tilewright.deploy.records import Task, Trial, staleness
from tilewright.problems import Problem, parse, read_workload
from tilewright.spaces import spaces_for
from tilewright.spaces.space import Config
from tilewright.tuner import units
from tilewright.tuner.analysis import rank_correlation
from tilewright.tuner.database import Database, MemoryDatabase
from tilewright.tuner.features import Describer
from tilewright.tuner.knowledge import Knowledge, shipped_logs
from tilewright.tuner.lab import Batch, Lab, Setup
from tilewright.tuner.model import CostModel
from tilewright.tuner.search import Search, merits

PROBLEMS = (
    "matmul --dt=f32 49x960:960x160",
    "matmul --dt=bf16 7x1280:1280x1000",
    "matmul --dt=u8:s8:f32 77x512:512x2048",
    "matmul --dt=f32 --weights=variable 8x100x80:8x80x100",
    "matmul --dt=bf16 --attr-post-ops=relu 784x144:144x24",
    "matmul --dt=u8:s8:u8 --attr-scales=wei:per_oc 30x200:200x90",
    "matmul --dt=f32 3x2560:2560x2560",
    "matmul --dt=f32 577x1024:1024x1024",
    "matmul --dt=bf16 --stag=ba 300x640:640x320",
    "matmul --dt=bf16 24x5120:5120x1280",
    "matmul --dt=s8:s8:f32 1500x384:384x1536",
    "matmul --dt=f32 --weights=variable --wtag=ba 60x700:700x500",
)
METHODS = ("search", "model off", "random")
NEAR = 1.03


class Oracle:
    """The quick timings of one problem's configs."""

    def __init__(self, lab: Lab, database: Database, problem: Problem) -> None:
        self.lab, self.database, self.problem = lab, database, problem
        self.task, self.spaces = Task(problem.key, lab.machine), spaces_for(problem, lab.machine)
        self.default = self.spaces[0].default()
        self.known = {
            trial.config: trial
            for number, task in database.tasks(problem.key).items()
            if task.identity == self.task.identity
            for trial in database.trials(number)
            if not staleness(task, trial, self.spaces)
        }

    def trials(self, configs: list[Config]) -> list[Trial]:
        if missing := tuple(config for config in configs if config not in self.known):
            yardstick = self.default if self.default in self.known else None
            for trial, roof in self.lab.run(Batch(self.problem, missing, yardstick)):
                self.database.add(self.task, [trial], roof)
                self.known[trial.config] = trial
        return [self.known[config] for config in configs]

    def search(
        self, count: int, seed: int, model: CostModel | None, hints: list[Config]
    ) -> list[Trial]:
        search = Search(self.problem, self.task, copy.deepcopy(model), seed, self.spaces)
        search.hints = hints
        while configs := search.propose(min(8, count - len(search.trials))):
            search.trials |= dict(zip(configs, self.trials(configs), strict=True))
            search.teach()
        return list(search.trials.values())

    def sample(self, count: int, seed: int) -> list[Trial]:
        """Random search also starts from the default."""
        rng = random.Random(seed)
        drawn = (rng.choice(self.spaces).sample(rng) for _ in range(20 * count))
        return self.trials(list(dict.fromkeys([self.default, *drawn]))[:count])


def leaders(run: list[Trial]) -> list[Config]:
    """After each trial, the config that looked best."""
    standings = (merits(run[:count]) for count in range(1, len(run) + 1))
    return [max(merit, key=merit.get) for merit in standings]


def race(oracle: Oracle, knowledge: Knowledge, options: argparse.Namespace) -> dict:
    machine, seeds = oracle.lab.machine, range(options.seeds)
    model = knowledge.model(machine, {space.name for space in oracle.spaces})
    hints = knowledge.hints(oracle.problem, machine)
    runs = {
        "search": [oracle.search(options.trials, seed, model, hints) for seed in seeds],
        "model off": [oracle.search(options.trials, seed, None, []) for seed in seeds],
        "random": [oracle.sample(options.random, seed) for seed in seeds],
    }
    oracle.search(options.long, options.seeds, model, hints)
    merit = merits(oracle.known.values())
    top = sorted(merit, key=merit.get)[-8:]
    led = [config for found in runs.values() for run in found for config in leaders(run)]
    usual = min(trial.seconds * trial.speedup for trial in oracle.known.values() if trial.ok)
    speedups = retime(oracle.lab, oracle.problem, [*top, *led], usual)
    best = max(speedups.values())
    result = {
        method: [list(accumulate((speedups[c] / best for c in leaders(run)), max)) for run in found]
        for method, found in runs.items()
    }
    correlation = None
    if score := model.scorer(oracle.task):
        sampled = list({trial for run in runs["random"] for trial in run})
        describe = Describer(oracle.spaces, oracle.task.objective, oracle.default)
        scores = score([describe(trial.config) for trial in sampled]).tolist()
        correlation = rank_correlation(scores, [trial.speedup or 0 for trial in sampled])
    return result | {"best": best, "correlation": correlation}


def trials_to_near(curve: list[float]) -> int:
    """One more than the run's length if it never got there, which flatters the slower method."""
    return next((i for i, share in enumerate(curve, 1) if share * NEAR >= 1), len(curve) + 1)


def summarize(results: list[dict], longest: int) -> None:
    marks = [n for n in (1, 2, 4, 8, 16, 32, 64, 128, 256) if n <= longest]
    print("\nshare of the best speed after so many trials: median (geometric mean)")
    print(f"{'':10}", *(f"{n:>14}" for n in marks))
    for method in METHODS:
        curves = [curve for result in results for curve in result[method]]
        columns = [[curve[min(n, len(curve)) - 1] for curve in curves] for n in marks]
        print(f"{method:10}", *(f" {median(c):.3f} ({geometric_mean(c):.3f})" for c in columns))
    if hard := [result for result in results if result["best"] > 1.05]:
        print(f"\nmedian trials to within 3%, on the {len(hard)} whose default is over 5% off:")
        for method in METHODS:
            curves = [curve for result in hard for curve in result[method]]
            missed = sum(trials_to_near(curve) > len(curve) for curve in curves)
            needed = median(map(trials_to_near, curves))
            print(f"{method:10} {needed:g} ({missed} of {len(curves)} runs never got there)")
    if known := [r["correlation"] for r in results if r["correlation"] is not None]:
        print(f"\nmedian rank correlation on random configs, before any trial: {median(known):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", nargs="*", help="files of problems, instead of the usual")
    parser.add_argument("--db", default="search.db")
    parser.add_argument("--logs", nargs="*", type=Path, default=shipped_logs())
    parser.add_argument("--first", type=int, help="take only so many of the problems")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--random", type=int, default=256, help="trials of each random search")
    parser.add_argument("--long", type=int, default=1000, help="trials of the long search")
    options = parser.parse_args()
    given = read_workload(options.workload).problems if options.workload else map(parse, PROBLEMS)
    problems, results = [parse(problem.key) for problem in given][: options.first], []
    with tempfile.TemporaryDirectory() as folder:
        knowledge = Knowledge(MemoryDatabase(), logs_without(problems, options.logs, Path(folder)))
    with Database(options.db) as database, Lab(Setup()) as lab:
        print(units.machine_name(lab.machine))
        for problem in problems:
            results.append(result := race(Oracle(lab, database, problem), knowledge, options))
            needed = (f"{m} {median(map(trials_to_near, result[m])):g}" for m in METHODS)
            print(f"best {result['best']:.2f}x; trials to 3%: {', '.join(needed)}; {problem.key}")
    summarize(results, max(options.trials, options.random))


if __name__ == "__main__":
    main()
