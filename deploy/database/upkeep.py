"""Looking after a database: summaries, merging and pruning."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.deploy.database.exchange import sample
from tilewright.deploy.database.records import (
    Records,
    Task,
    Trial,
    identity,
    is_superseded,
    staleness,
)
from tilewright.deploy.database.writing import Database
from tilewright.schedules.registry import spaces_or_none
from tilewright.schedules.space import Space


@dataclass(frozen=True)
class Summary:
    """A task's trials. `best` is current if any is; otherwise `why` says how it is stale."""

    number: int
    task: Task
    trials: list[Trial]
    stale: list[Trial]
    best: Trial | None
    why: str

    @property
    def current(self) -> list[Trial]:
        stale = set(self.stale)
        return [trial for trial in self.trials if trial not in stale]


def summaries(records: Records) -> Iterator[Summary]:
    for number, task in records.tasks().items():
        trials, spaces = records.trials(number), spaces_of(task)
        reasons = {trial: staleness(task, trial, spaces) for trial in trials}
        working = (trial for trial in trials if trial.ok)
        best = max(working, key=lambda trial: (not reasons[trial], trial.rank), default=None)
        stale = [trial for trial in trials if reasons[trial]]
        yield Summary(number, task, trials, stale, best, reasons[best] if best else "")


def merge(database: Database, source: Records) -> int:
    """Add all of another database, or none of it. Returns how many trials were news."""
    tasks = source.tasks().items()
    with database.transaction():
        return sum(database.add(task, source.trials(n), source.roof(n)) for n, task in tasks)


def differences(old: Records, new: Records) -> Iterator[tuple[Task, Trial | None, Trial | None]]:
    """The tasks whose winning configs differ, each with its two winners."""
    sides: dict[object, list[Summary | None]] = defaultdict(lambda: [None, None])
    for side, records in enumerate((old, new)):
        for each in sorted(summaries(records), key=lambda each: not each.why):
            task = each.task
            sides[task.problem, identity(task.machine), task.objective][side] = each
    for pair in sides.values():
        before, after = (each.best if each else None for each in pair)
        if (before and before.config) != (after and after.config):
            yield next(filter(None, pair)).task, before, after


def surplus(summary: Summary, stale: bool, keep: int | None, model: str | None) -> list[Trial]:
    """The trials that pruning removes: a machine's, the stale, or all but `keep` of each task.

    Unless its machine is named, a trial that may be a newer release's is not ours to judge.
    """
    if summary.task.machine.model == model:
        return summary.trials
    spaces, current = spaces_of(summary.task), summary.current
    old = [trial for trial in summary.stale if is_superseded(summary.task, trial, spaces)]
    removed = set(old) if stale else set()
    if keep is not None:
        removed |= {*current, *old} - {*sample(current, keep), *sample(old, keep)}
    return [trial for trial in summary.trials if trial in removed]


def spaces_of(task: Task) -> list[Space]:
    return spaces_or_none(task.parsed, task.machine) if task.parsed else []
