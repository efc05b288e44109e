"""How soon the search nears the best config of problems that its model has never seen.

    python benchmarks/tuner_search.py [--db search.db]

It races the search, the search with the model off, and random sampling. To find the best, a small
space is then tried whole; in a larger one a search takes over all the runs' trials and goes on to
1,000. Every config that was ever in the lead is timed again to choose the winners, as finalists
are, and the winners a third time, beside the best, for their score. Trials are kept in the
database, so that a config is measured once however many runs ask for it, and a stopped benchmark
goes on where it was.
"""

import argparse
import copy
import random
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate, chain, islice
from pathlib import Path
from statistics import geometric_mean, median

from tuner_common import logs_without, retime

from tilewright.deploy.database.records import Task, Trial, staleness
from tilewright.deploy.database.writing import Database, MemoryDatabase
from tilewright.problems import Problem, parse, read_workload
from tilewright.runtime.config import Config
from tilewright.schedules.registry import spaces_for
from tilewright.schedules.space import Space
from tilewright.tuner.measure.measurer import Batch, Measurer, Setup
from tilewright.tuner.report import units
from tilewright.tuner.report.analysis import rank_correlation
from tilewright.tuner.search.features import Featurizer
from tilewright.tuner.search.model import CostModel
from tilewright.tuner.search.priors import PriorRecords, shipped_logs
from tilewright.tuner.search.search import Search, merits
from tilewright.tuner.search.tasks import BATCH

PROBLEMS = (
    "matmul --dt=f32 49x960:960x160",
    "matmul --dt=bf16 7x1280:1280x1000",
    "matmul --dt=u8:s8:f32 77x512:512x2048",
    "matmul --dt=f32 --weights=variable 8x100x80:8x80x100",
    "matmul --dt=f32 3x2560:2560x2560",
    "matmul --dt=bf16 --stag=ba 300x640:640x320",
    "conv --dir=FWD_I --dt=f32 --stag=axb --dtag=axb mb1ic160ih19oc192kh3ph1",
    "conv --dir=FWD_I --dt=bf16 --stag=axb --dtag=axb mb1ic96ih30oc128kh3ph1",
    "matmul --dt=u8:s8:u8 --attr-scales=wei:per_oc 30x200:200x90",
    "sdpa --dt=bf16 --ktag=abdc 1x6x257x64:1x6x64x257:1x6x257x64",
    "sdpa --dt=bf16 --ktag=abdc 1x8x160x80:1x8x80x77:1x8x77x80",
    "softmax --dir=FWD_I --axis=1 300x1000",
)
METHODS = ("search", "model off", "random")
NEAR = 1.03


class Oracle:
    """The quick timings of one problem's configs."""

    def __init__(self, measurer: Measurer, database: Database, problem: Problem) -> None:
        self.measurer, self.database, self.problem = measurer, database, problem
        self.task, self.spaces = (
            Task(problem.key, measurer.machine),
            spaces_for(problem, measurer.machine),
        )
        self.default = self.spaces[0].default()
        self.known = {
            trial.config: trial
            for number, task in database.tasks(problem.key).items()
            if task.identity == self.task.identity
            for trial in database.trials(number)
            if not staleness(task, trial, self.spaces)
        }

    def trials(self, configs: list[Config]) -> list[Trial]:
        missing = [config for config in configs if config not in self.known]
        for start in range(0, len(missing), BATCH):
            baseline = self.default if self.default in self.known else None
            to_beat = max(merits(self.known.values()).values(), default=1)
            batch = Batch(self.problem, tuple(missing[start : start + BATCH]), baseline, to_beat)
            for trial, roof in self.measurer.run(batch):
                self.database.add(self.task, [trial], roof)
                self.known[trial.config] = trial
        return [self.known[config] for config in configs]

    def search(
        self,
        count: int,
        seed: int,
        model: CostModel | None,
        hints: list[Config],
        earlier: Iterable[Trial] = (),
    ) -> list[Trial]:
        search = Search(self.problem, self.task, copy.deepcopy(model), seed, self.spaces)
        search.hints, search.trials = hints, {trial.config: trial for trial in earlier}
        search.teach()
        while configs := search.propose(min(BATCH, count - len(search.trials))):
            search.trials |= dict(zip(configs, self.trials(configs), strict=True))
            search.teach()
        return list(search.trials.values())

    def sample(self, count: int, seed: int) -> list[Trial]:
        """Random search also starts from the default."""
        rng = random.Random(seed)
        drawn = (rng.choice(self.spaces).sample(rng) for _ in range(20 * count))
        return self.trials(list(dict.fromkeys([self.default, *drawn]))[:count])

    def complete(self, count: int, model: CostModel, hints: list[Config]) -> None:
        """Try every config, or if there are more than `count`, search until so many are known."""
        every = chain.from_iterable(completions(s, {"schedule": s.name}) for s in self.spaces)
        if len(configs := list(islice(every, count + 1))) <= count:
            self.trials(configs)
        elif len(self.known) < count:
            self.search(count, -1, model, hints, self.known.values())


def completions(space: Space, chosen: dict) -> Iterator[Config]:
    name = next((name for name in space.knobs if name not in chosen), None)
    if name is None:
        yield Config(chosen)
        return
    for value in space.knobs[name].values(space, Config(chosen)):
        yield from completions(space, chosen | {name: value})


def leaders(run: list[Trial]) -> list[Config]:
    """After each trial, the config that looked best."""
    standings = (merits(run[:count]) for count in range(1, len(run) + 1))
    return [max(merit, key=merit.get) for merit in standings]


def race(oracle: Oracle, priors: PriorRecords, options: argparse.Namespace) -> dict:
    machine, seeds = oracle.measurer.machine, range(options.seeds)
    model = priors.model(machine, {space.name for space in oracle.spaces})
    hints = priors.hints(oracle.problem, machine)
    runs = {
        "search": [oracle.search(options.trials, seed, model, hints) for seed in seeds],
        "model off": [oracle.search(options.trials, seed, None, []) for seed in seeds],
        "random": [oracle.sample(options.random, seed) for seed in seeds],
    }
    oracle.complete(options.long, model, hints)
    merit = merits(oracle.known.values())
    top = sorted(merit, key=merit.get, reverse=True)[:16]
    led = {method: [leaders(run) for run in found] for method, found in runs.items()}
    contenders = [config for found in led.values() for run in found for config in run]
    finals = retime(oracle.measurer, oracle.problem, [*top, *contenders], top[0])
    better = partial(max, key=finals.get)
    best = better(finals)
    won = {m: [list(accumulate(run, better)) for run in found] for m, found in led.items()}
    winners = [config for found in won.values() for run in found for config in run]
    shares = retime(oracle.measurer, oracle.problem, winners, best)
    result = {m: [[shares[c] for c in run] for run in found] for m, found in won.items()}
    correlation = None
    if score := model.scorer(oracle.task):
        sampled = list({trial for run in runs["random"] for trial in run})
        featurize = Featurizer(oracle.spaces, oracle.task.objective, oracle.default)
        scores = score([featurize(trial.config) for trial in sampled]).tolist()
        correlation = rank_correlation(scores, [trial.speedup or 0 for trial in sampled])
    return result | {"best": 1 / shares[oracle.default], "correlation": correlation}


def trials_to_near(curve: list[float]) -> int:
    """One more than the run's length if it never got there, which flatters the slower method."""
    return next((i for i, share in enumerate(curve, 1) if share * NEAR >= 1), len(curve) + 1)


def summarize(results: list[dict], longest: int) -> None:
    marks = [n for n in (1, 2, 4, 8, 16, 32, 48, 96, 256) if n <= longest]
    print("\nshare of the best speed after so many trials: median (geometric mean)")
    print(f"{'':10}", *(f"{n:>14}" for n in marks))
    for method in METHODS:
        curves = [curve for result in results for curve in result[method]]
        reached = [n for n in marks if n <= max(map(len, curves))]
        columns = [[curve[min(n, len(curve)) - 1] for curve in curves] for n in reached]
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
    parser.add_argument("--trials", type=int, default=48)
    parser.add_argument("--random", type=int, default=96, help="trials of each random search")
    parser.add_argument("--long", type=int, default=1000, help="trials to find the best in")
    options = parser.parse_args()
    given = read_workload(options.workload).problems if options.workload else map(parse, PROBLEMS)
    problems, results = [parse(problem.key) for problem in given][: options.first], []
    with tempfile.TemporaryDirectory() as folder:
        priors = PriorRecords(MemoryDatabase(), logs_without(problems, options.logs, Path(folder)))
    with Database(options.db) as database, Measurer(Setup()) as measurer:
        print(units.machine_name(measurer.machine))
        for problem in problems:
            oracle = Oracle(measurer, database, problem)
            results.append(result := race(oracle, priors, options))
            needed = (f"{m} {median(map(trials_to_near, result[m])):g}" for m in METHODS)
            print(f"{problem.key}\n  best of {len(oracle.known)}: {result['best']:.2f}x", end="; ")
            print(f"trials to 3%: {', '.join(needed)}", flush=True)
    summarize(results, max(options.trials, options.random))


if __name__ == "__main__":
    main()
