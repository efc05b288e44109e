"""Tuning a workload for one machine: which batch comes next, and what the trials add up to."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace

from tilewright.deploy.database.records import Objective, Roof, Task, Trial, in_order, staleness
from tilewright.deploy.database.writing import Database
from tilewright.deploy.ranges import tasks_like
from tilewright.problems import Problem, ranges
from tilewright.problems.errors import UnsupportedError
from tilewright.runtime.config import Config
from tilewright.schedules.registry import spaces_for
from tilewright.targets.machine import Machine
from tilewright.tuner.measure import roofline
from tilewright.tuner.measure.measurer import Batch
from tilewright.tuner.model.correction import Features, shipped
from tilewright.tuner.search.model import CostModel
from tilewright.tuner.search.priors import PriorRecords
from tilewright.tuner.search.ranges import RangeSearch
from tilewright.tuner.search.sample_points import RangePlan
from tilewright.tuner.search.search import Search, merits

BATCH = 8
_NEAR_THE_LIMIT = 0.97
_OVERRUN = 0.05
"""The share of a time limit by which timing disturbed finalists again may exceed it."""

_GPU_FINAL_SECONDS = 0.45
"""Finalists on a GPU take at least this long, under load."""

_JOINING = 3
"""Joining a range takes about as long as so many trials of each part."""

_HOPELESS_AFTER = 12
"""Trials of a problem, none of which worked."""


@dataclass(frozen=True)
class Budget:
    """`trials` for each problem, earlier ones included, and `seconds` for all of them from `start`.

    With `patience`, a problem also ends near the machine's limit, or that many trials after its
    last gain.
    """

    trials: int | None
    seconds: float | None
    patience: int | None
    start: float

    @classmethod
    def of(cls, trials: int | None, seconds: float | None) -> "Budget":
        if trials is None and seconds is None:
            return cls(None, 250, 32, time.monotonic())
        return cls(trials, seconds, 256 if trials is None else None, time.monotonic())

    @property
    def spent(self) -> float:
        return time.monotonic() - self.start


@dataclass(frozen=True)
class Result:
    """What tuning has found for the problem whose key is `problem`.

    `config` is None if no candidate worked, and `reason` then says why. `share` is the part of the
    machine's measured `limit`, its peak or its bandwidth, that the config reaches. A range has the
    mean time of its `parts`, by their weights.
    """

    problem: str
    machine: Machine
    weight: float
    trials: int
    failures: int
    config: Config | None = None
    seconds: float | None = None
    speedup: float | None = None
    share: float | None = None
    limit: str = ""
    reason: str = ""
    parts: tuple["Result", ...] = ()


class TaskScheduler:
    """Several batches may be out at once. `width` is how many configs build at the same time.

    `weights` are those of fixed problems and of parts, and `plans` say which parts make a range.
    """

    def __init__(
        self,
        weights: Mapping[Problem, float],
        machine: Machine,
        objective: Objective,
        database: Database,
        priors: PriorRecords,
        budget: Budget,
        width: int,
        seed: int,
        plans: Sequence[RangePlan] = (),
    ) -> None:
        self.machine, self.refused = machine, dict[Problem, str]()
        self._weights, self._database, self._priors = weights, database, priors
        self._budget, self._width = budget, width
        spaces = {}
        for problem in weights:
            try:
                spaces[problem] = spaces_for(problem, machine)
            except UnsupportedError as reason:
                self.refused[problem] = str(reason)
        trees = shipped(machine.target.backend.name)
        self._searches = {
            p: Search(p, self._task(p, objective), CostModel(trees) if trees else None, seed, found)
            for p, found in spaces.items()
        }
        self._roofs: dict[Problem, Roof] = defaultdict(Roof)
        self._cost: dict[Problem, float] = defaultdict(lambda: 0.25)
        self._out: dict[Problem, int] = defaultdict(int)
        self._surveys: dict[Problem, float] = defaultdict(float)
        """The seconds that each has spent on describing configs for its next batch."""
        self._surveying: set[Problem] = set()
        self._exhausted: set[Problem] = set()
        self._closed: set[Problem] = set()
        self._ending = False
        for search in self._searches.values():
            self._resume(search)
        self._ranges = {
            plan.whole: RangeSearch(
                plan, self._task(plan.whole, objective), self._searches, database
            )
            for plan in plans
            if self.refused.keys().isdisjoint(plan.problems)
        }
        self._range_of = {p: each for each in self._ranges.values() for p in each.plan.problems}

    def _task(self, problem: Problem, objective: Objective) -> Task:
        """A part goes on with its records, whatever those call its sizes."""
        stored = tasks_like(self._database, problem) if problem.is_part else ()
        keys = (task.problem for _, task, other in stored if ranges.is_same_part(problem, other))
        return Task(next(keys, problem.key), self.machine, objective)

    def _resume(self, search: Search) -> None:
        task = search.task
        for number, stored in self._database.tasks(task.problem).items():
            if stored.identity == task.identity:
                self._roofs[search.problem] = self._database.roof(number)
                trials = self._database.trials(number)
                search.trials = {
                    t.config: t for t in trials if not staleness(task, t, search.spaces)
                }
        if not search.working:  # More likely the machine's fault than every candidate's.
            search.trials.clear()
        elif search.default in search.trials and not search.trials[search.default].ok:
            del search.trials[search.default]

    @property
    def planned_trials(self) -> int | None:
        if (each := self._budget.trials) is None or self._budget.seconds is not None:
            return None
        return sum(max(0, max(each, 1) - len(search.trials)) for search in self._searches.values())

    def next_batch(self) -> Batch | None:
        """What to do now; None if there is nothing, at least until the batches that are out end."""
        while batch := self._choose():
            if batch.configs or batch.survey:
                self._out[batch.problem] += 1
                return batch
            self._exhausted.add(batch.problem)
        return None

    def record(self, batch: Batch, trial: Trial, roof: Roof | None) -> None:
        if whole := self._ranges.get(batch.problem):
            whole.record(trial)
            return
        search = self._searches[batch.problem]
        earlier = search.trials.get(trial.config)
        predicted = earlier.predicted if earlier else search.pending.get(trial.config)
        trial = replace(trial, predicted=predicted)
        self._database.add(search.task, [trial], roof)
        search.trials[trial.config] = trial
        if roof:
            known = self._roofs[batch.problem]
            self._roofs[batch.problem] = Roof(*map(max, astuple(roof), astuple(known)))

    def finish(
        self, batch: Batch, seconds: float, described: Sequence[Features | None] = ()
    ) -> None:
        self._out[batch.problem] -= 1
        if not (search := self._searches.get(batch.problem)):
            return
        for config in batch.configs:
            search.pending.pop(config, None)
        if batch.survey and search.model:
            search.model.add(dict(itertools.zip_longest(batch.survey, described)))
            self._surveys[batch.problem] += seconds
            self._surveying.remove(batch.problem)
        elif not batch.final:
            seconds += self._surveys.pop(batch.problem, 0)
            if batch.baseline is not None:
                self._cost[batch.problem] = seconds / len(batch.configs)
        if batch.final and search.winner and search.winner.confirmed:
            self._closed.add(batch.problem)

    def results(self) -> list[Result]:
        """One for each problem that was given: a range, or each of the parts that were listed."""
        results: dict[Problem, Result] = {}
        for problem, search in self._searches.items():
            whole = self._range_of.get(problem)
            if not whole or whole.plan.is_listed:
                results[problem] = self._result(search)
            elif whole.plan.whole not in results:
                results[whole.plan.whole] = self._range_result(whole)
        return list(results.values())

    def _choose(self) -> Batch | None:
        """Without a time limit, one problem after another, so that its reference is computed once.
        With one, every default first; then wherever a second gains most; then all the finalists.
        A range is joined once all of its parts have ended.
        """
        for whole in self._ranges.values():
            if not any(self._out[problem] for problem in whole.plan.problems):
                whole.advance(self._room_to_explore)
        if batch := self._choose_search():
            return batch
        is_late = self._budget.spent > (self._budget.seconds or math.inf)
        for problem, whole in self._ranges.items():
            if self._closed.issuperset(whole.plan.problems) and (config := whole.to_join(is_late)):
                return Batch(problem, (config,), final=True)
        return None

    def _choose_search(self) -> Batch | None:
        searches = [s for s in self._searches.values() if s.problem not in self._closed]
        if self._budget.seconds is None:
            for search in searches:
                if self._is_ready(search) and self._is_open(search):
                    return self._batch(search, BATCH)
                if final := self._final(search):
                    return final
            return None
        left = self._seconds_left()
        for search in searches:
            if self._is_ready(search) and search.default not in search.trials:
                affordable = left / len(searches) > 2 * self._cost[search.problem]
                return self._batch(search, self._width if affordable else 1)
        for search in searches:
            if self._is_ready(search) and search.owed:
                return self._batch(search, len(search.owed))
        candidates = [s for s in searches if self._is_ready(s) and self._is_open(s)]
        if left <= 0 and not self._ending:
            self._ending = True
            return self._choose()  # Ranges that have no layout must now take one.
        if candidates and not self._ending:
            search = max(candidates, key=self._promise)
            return self._batch(search, min(BATCH, 1 + int(left / self._cost[search.problem])))
        return next(filter(None, map(self._final, searches)), None)

    def _room_to_explore(self, search: Search) -> int:
        """A range may look for its layout with half of the budget at most."""
        budget = self._budget
        is_late = budget.seconds is not None and budget.spent >= self._seconds_left()
        if is_late or not self._has_room(search):
            return 0
        return BATCH if budget.trials is None else budget.trials // 2 - len(search.trials)

    def _is_waiting(self, search: Search) -> bool:
        """A part is searched only once its range has a layout, but for the one that explores."""
        whole = self._range_of.get(search.problem)
        return bool(whole and whole.layout is None and search is not whole.explorer)

    def _batch(self, search: Search, size: int) -> Batch:
        if size == BATCH:
            size = max(size, self._width)
        if self._is_waiting(search):
            size = len(search.owed)
        elif (whole := self._range_of.get(search.problem)) and whole.layout is None:
            size = min(size, max(1, self._room_to_explore(search)))
        if self._budget.trials is not None:
            size = max(1, min(size, self._budget.trials - len(search.trials) - len(search.pending)))
        if size > 1 and not search.hints:
            search.hints = self._priors.hints(search.problem, self.machine)
        if survey := search.survey(size):
            self._surveying.add(search.problem)
            return Batch(search.problem, (), survey=tuple(survey))
        baseline = search.baseline
        return Batch(
            search.problem,
            tuple(search.propose(size)),
            baseline.config if baseline else None,
            max(merits(search.trials.values()).values(), default=1),
        )

    def _final(self, search: Search) -> Batch | None:
        if self._out[search.problem] or search.problem in self._closed:
            return None
        if (whole := self._range_of.get(search.problem)) and whole.layout is None:
            return None
        if finalists := search.finalists():
            usual = min((trial.seconds or 0) * (trial.speedup or 0) for trial in search.working)
            limit = self._budget.seconds
            if len(finalists) == 1 or (
                limit is not None and self._seconds_left() < -_OVERRUN * limit
            ):
                usual = math.inf
            return Batch(search.problem, tuple(finalists), final=True, usual_seconds=usual)
        self._closed.add(search.problem)
        return None

    def _is_ready(self, search: Search) -> bool:
        """A second batch can be sent only once there is a baseline, and its survey has ended."""
        may_overlap = search.baseline is not None and search.problem not in self._surveying
        return not self._out[search.problem] or may_overlap

    def _is_open(self, search: Search) -> bool:
        return bool(search.owed) or (not self._is_waiting(search) and self._has_room(search))

    def _has_room(self, search: Search) -> bool:
        budget, tried = self._budget, search.trials.keys() | search.pending.keys()
        if search.problem in self._exhausted:
            return False
        if budget.trials is not None and len(tried) >= budget.trials:
            return False
        if search.baseline is None:
            return len(tried) < _HOPELESS_AFTER
        if budget.patience is None:
            return True
        return search.trials_since_gain < budget.patience and self._share(search) < _NEAR_THE_LIMIT

    def _share(self, search: Search) -> float:
        best = search.working[0].seconds if search.working else None
        reached = best and roofline.share(search.problem, self._roofs[search.problem], best)
        return reached[0] if reached else 0.5

    def _promise(self, search: Search) -> float:
        """What a second of search may take off the workload's total, up to a common factor."""
        seconds = (search.working[0].seconds or 0) if search.working else 1
        headroom = min(max(1 - self._share(search), 0.02), 0.5)
        effort = BATCH + len(search.trials) + len(search.pending) + 2 * search.trials_since_gain
        gain = self._weights[search.problem] * seconds * headroom / effort**2
        return gain / self._cost[search.problem]

    def _seconds_left(self) -> float:
        """For searching, once time is set aside to time the finalists."""
        total, reserved = self._budget.seconds or 0, 0.0
        for search in self._searches.values():
            if (baseline := search.baseline) and search.problem not in self._closed:
                usual = len(search.finalists()) * (0.12 + 9 * (baseline.seconds or 0))
                reserved += max(usual, _GPU_FINAL_SECONDS * self.machine.target.backend.on_device)
        reserved += _JOINING * sum(self._cost[problem] for problem in self._range_of)
        return total - self._budget.spent - reserved

    def _range_result(self, whole: RangeSearch) -> Result:
        parts = tuple(self._result(search) for search in whole.searches)
        trials, failures = sum(p.trials for p in parts), sum(p.failures for p in parts)
        weight, reason = sum(p.weight for p in parts), max(p.reason for p in parts)
        result = Result(whole.plan.whole.key, self.machine, weight, trials, failures, reason=reason)
        result = replace(result, parts=parts)
        if not (trial := whole.joined):
            return result
        if not trial.ok:
            reason = f"{trial.status}: {trial.reason}"
            return replace(result, failures=result.failures + 1, reason=reason)
        return replace(result, config=trial.config, seconds=trial.seconds, speedup=trial.speedup)

    def _result(self, search: Search) -> Result:
        problem, trials = search.problem, search.trials.values()
        failures = [trial for trial in trials if not trial.ok]
        result = Result(
            problem.key, self.machine, self._weights[problem], len(trials), len(failures)
        )
        if failures:
            result = replace(result, reason=f"{failures[0].status}: {failures[0].reason}")
        if (winner := search.winner) is None or winner.seconds is None:
            return result
        share, limit = roofline.share(problem, self._roofs[problem], winner.seconds) or (None, "")
        return replace(
            result,
            config=in_order(winner.config, search.spaces),
            seconds=winner.seconds,
            speedup=winner.speedup,
            share=share,
            limit=limit,
        )
