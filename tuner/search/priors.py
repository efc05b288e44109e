"""What is known before a search begins: the user's database, and the shipped logs."""

import itertools
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

from tilewright.deploy.database.exchange import import_file
from tilewright.deploy.database.records import Records
from tilewright.deploy.database.writing import MemoryDatabase
from tilewright.deploy.nearest import suggestions
from tilewright.problems import Problem
from tilewright.runtime.config import Config
from tilewright.targets.machine import Machine

_HINTS = 3


def shipped_logs() -> list[Path]:
    return sorted(Path(str(files("tilewright.logs"))).glob("*.jsonl"))


class PriorRecords:
    def __init__(self, database: Records, logs: Iterable[Path]) -> None:
        shipped = MemoryDatabase()
        for path in logs:
            import_file(shipped, path)
        self._sources = database, shipped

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
