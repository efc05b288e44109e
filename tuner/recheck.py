"""Checking and timing a database's best configs again, as after an upgrade."""

from collections import defaultdict
from collections.abc import Iterator

from tilewright.deploy.database.records import (
    Task,
    Trial,
    identity,
)
from tilewright.deploy.database.upkeep import Summary, spaces_of, summaries
from tilewright.deploy.database.writing import Database
from tilewright.problems import ranges
from tilewright.problems.errors import InputError
from tilewright.targets import host
from tilewright.tuner.measure.measurer import Batch, Measurer, Setup

_RECHECKED = 4


def rechecked(database: Database) -> Iterator[tuple[Task, list[Trial]]]:
    """Build, check and time the best few configs of each of this host's tasks once more.

    The results are stored as current records. A config that is no longer legal gives way to the
    nearest that is.
    """
    work: dict[Setup, dict[str, list[Summary]]] = defaultdict(lambda: defaultdict(list))
    for each in summaries(database):
        machine = each.task.machine
        setup = Setup(machine.target.name, machine.threads, each.task.objective)
        is_kernel = each.task.parsed and not ranges.is_whole(each.task.parsed)
        if each.best and is_kernel and spaces_of(each.task) and _is_here(setup, each.task):
            work[setup][each.task.problem].append(each)
    for setup, problems in work.items():
        with Measurer(setup) as measurer:
            for key, found in problems.items():
                task, trials = Task(key, measurer.machine, setup.objective), []
                for trial, roof in measurer.run(_finalists(task, found)):
                    database.add(task, [trial], roof)
                    trials.append(trial)
                yield task, trials


def _is_here(setup: Setup, task: Task) -> bool:
    machine = task.machine
    try:
        same = identity(setup.machine()) == identity(machine)
    except InputError:
        return False
    return same and (machine.target.backend.on_device or machine.threads <= host.default_threads())


def _finalists(task: Task, found: list[Summary]) -> Batch:
    spaces = {space.name: space for space in spaces_of(task)}
    first = next(iter(spaces.values()))
    configs = [first.default()]
    for each in found:
        for trials in (each.current, each.stale):
            working = sorted((t for t in trials if t.ok), key=lambda t: t.rank, reverse=True)
            for trial in working[:_RECHECKED]:
                if space := spaces.get(str(trial.config["schedule"])):
                    configs.append(space.nearest({**space.default(), **trial.config}))
    return Batch(task.parsed or first.problem, tuple(dict.fromkeys(configs)), final=True)
