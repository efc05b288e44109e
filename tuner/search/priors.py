"""What is known before a search begins: the user's database, and the shipped logs."""

import itertools
from collections.abc import Hashable, Iterable
from importlib.resources import files
from pathlib import Path

from tilewright.deploy.database.exchange import import_file, sample
from tilewright.deploy.database.records import Records, Task
from tilewright.deploy.database.writing import MemoryDatabase
from tilewright.deploy.lookup import suggestions
from tilewright.problems import Problem, ranges
from tilewright.problems.errors import UnsupportedError
from tilewright.runtime.config import Config
from tilewright.schedules.registry import spaces_for
from tilewright.targets.machine import Machine
from tilewright.tuner.search.features import Featurizer
from tilewright.tuner.search.model import CostModel, Examples

_MOST_EXAMPLES = 6000
_EXAMPLES_A_TASK = 96
_HINTS = 3


def shipped_logs() -> list[Path]:
    return sorted(Path(str(files("tilewright.logs"))).glob("*.jsonl"))


class PriorRecords:
    def __init__(self, database: Records, logs: Iterable[Path]) -> None:
        shipped = MemoryDatabase()
        for path in logs:
            import_file(shipped, path)
        self._sources = database, shipped

    def model(self, machine: Machine, schedules: set[str]) -> CostModel:
        """A model that has seen the trials of these schedules, from like machines if many."""
        tasks = [
            (source, number, task)
            for source in self._sources
            for number, task in reversed(source.tasks().items())
            if task.machine.target.backend == machine.target.backend
        ]
        tasks.sort(key=lambda found: found[2].machine.target != machine.target)
        lessons: dict[Hashable, Examples] = {}
        budget = _MOST_EXAMPLES
        for source, number, task in tasks:
            if budget > 0:
                # A search replaces the database's trials of its task with its own, not the logs'.
                key = task if source is self._sources[0] else ("logs", task)
                lessons[key] = _examples(source, number, task, schedules)
                budget -= len(lessons[key])
        model = CostModel()
        for name, examples in reversed(lessons.items()):
            model.learn(name, examples)
        return model

    def hints(self, problem: Problem, machine: Machine) -> list[Config]:
        """What won for the most alike problems, from each source in turn."""
        found = [
            [
                config
                for _, config in itertools.islice(suggestions(source, problem, machine), _HINTS)
            ]
            for source in self._sources
        ]
        return [config for pair in itertools.zip_longest(*found) for config in pair if config]


def _examples(source: Records, number: int, task: Task, schedules: set[str]) -> Examples:
    """Trials of an older version still teach, as long as their configs are legal."""
    if (problem := task.parsed) is None or ranges.is_whole(problem):
        return []
    try:
        spaces = spaces_for(problem, task.machine)
    except UnsupportedError:
        return []
    if schedules.isdisjoint(space.name for space in spaces):
        return []
    trials = sample(source.trials(number), _EXAMPLES_A_TASK)
    trials = [trial for trial in trials if any(trial.config in space for space in spaces)]
    baseline = next((trial.config for trial in trials if trial.speedup == 1), None)
    featurize = Featurizer(spaces, task.objective, baseline or spaces[0].default())
    return [(featurize(trial.config), trial.speedup or 0) for trial in trials]
