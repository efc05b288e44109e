"""One run of the tuner: the database, a task scheduler for each machine, and the progress bar."""

import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from tilewright.deploy.database.records import FilePath, Trial
from tilewright.deploy.database.writing import Database
from tilewright.problems import Problem
from tilewright.targets.machine import Machine
from tilewright.tuner.measure.measurer import Batch, Measurer, Setup
from tilewright.tuner.search.priors import PriorRecords, shipped_logs
from tilewright.tuner.search.sample_points import RangePlan
from tilewright.tuner.search.tasks import Budget, Result, TaskScheduler


@dataclass(frozen=True)
class Session:
    weights: Mapping[Problem, float]
    db: FilePath
    setup: Setup
    budget: Budget
    seed: int = 0
    progress: bool = False
    logs: Sequence[Path] = field(default_factory=shipped_logs)
    plans: Sequence[RangePlan] = ()

    def run_here(self) -> list[Result]:
        with Measurer(self.setup) as measurer:
            return self.run_on(measurer)

    def run_on(self, measurer: Measurer) -> list[Result]:
        with Database(self.db) as database:
            tasks = self.task_scheduler(database, measurer.machine, self.setup.workers())
            with Progress(self, tasks.planned_trials) as progress:
                while batch := tasks.next_batch():
                    start = time.monotonic()
                    for trial, roof in measurer.run(batch):
                        tasks.record(batch, trial, roof)
                        progress.advance(batch, trial)
                    described = measurer.describe(batch)
                    tasks.finish(batch, time.monotonic() - start, described)
            return tasks.results()

    def task_scheduler(self, database: Database, machine: Machine, width: int) -> TaskScheduler:
        priors = PriorRecords(database, self.logs)
        objective, how = self.setup.objective, (self.budget, width, self.seed, self.plans)
        return TaskScheduler(self.weights, machine, objective, database, priors, *how)


class Progress:
    """Counts trials if their number is known, and otherwise seconds."""

    def __init__(self, session: Session, trials: int | None) -> None:
        self._budget, self._trials = session.budget, 0
        self._by_time = session.budget.seconds is not None
        self._bar = tqdm(
            total=session.budget.seconds if self._by_time else trials,
            desc="tuning",
            unit="s" if self._by_time else "trial",
            bar_format="{l_bar}{bar:16}| {elapsed}<{remaining}{postfix}",
            mininterval=0.2 if sys.stderr.isatty() else 10,
            disable=not session.progress,
            dynamic_ncols=True,
        )

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def advance(self, batch: Batch, trial: Trial) -> None:
        self._trials += not batch.final
        best = "finalists" if batch.final else f"{max(batch.to_beat, trial.speedup or 0):.2f}x"
        shape = batch.problem.key.rpartition(" ")[2]
        self._bar.set_postfix_str(f"{self._trials} trials, {shape} {best}", refresh=False)
        done = self._budget.spent if self._by_time else self._trials
        self._bar.update(min(done, self._bar.total or done) - self._bar.n)
