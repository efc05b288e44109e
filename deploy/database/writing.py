"""Writing the tuning database. Any number of processes may do so at once."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tilewright.deploy.database.records import (
    APPLICATION_ID,
    FORMAT,
    MIGRATIONS,
    TRIAL_COLUMNS,
    FilePath,
    Records,
    Roof,
    Task,
    Trial,
)
from tilewright.problems.errors import InputError
from tilewright.runtime.config import Config

# The later measurement of a config replaces the earlier, but a quick timing never replaces a
# finalist's. So the same records give the same database, however often they are added.
_ADD_TRIAL = f"""
    INSERT INTO trials (task, {", ".join(TRIAL_COLUMNS)}) VALUES (?{", ?" * len(TRIAL_COLUMNS)})
    ON CONFLICT (task, config, version)
    DO UPDATE SET {", ".join(f"{column} = excluded.{column}" for column in TRIAL_COLUMNS)}
    WHERE CASE WHEN status = 'ok' AND excluded.status = 'ok' AND confirmed != excluded.confirmed
        THEN excluded.confirmed ELSE excluded.measured > measured END
"""


class Database(Records):
    """A database, made or migrated if need be. Outside a transaction, each call commits."""

    def __init__(self, path: FilePath) -> None:
        super().__init__(path)
        if self.format < FORMAT:
            self._migrate()

    def _connect(self) -> sqlite3.Connection:
        if not self.path.absolute().parent.is_dir():
            raise InputError(f"{self.path}: the folder {self.path.parent} does not exist")
        return self._open("rwc")

    def _migrate(self) -> None:
        with self.transaction():
            self._check_format()  # Another writer may have come first.
            for script in MIGRATIONS[self.format :]:
                for statement in script.split(";"):
                    self._rows(statement)
            self._rows(f"PRAGMA application_id = {APPLICATION_ID}")
            self._rows(f"PRAGMA user_version = {FORMAT}")
        self.format = FORMAT

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit all that is written inside, or none of it."""
        if self._connection.in_transaction:
            yield
            return
        self._rows("BEGIN IMMEDIATE")
        with self._explained(), self._connection:
            yield

    def add(self, task: Task, trials: Iterable[Trial], roof: Roof | None = None) -> int:
        """Store trials, and return how many of them were news."""
        with self.transaction():
            number = self._number(task)
            if roof is not None:
                self._rows(
                    "UPDATE tasks SET peak = max(peak, ?), bandwidth = max(bandwidth, ?)"
                    " WHERE id = ?",
                    *(roof.peak, roof.bandwidth, number),
                )
            rows = (
                (number, _text(trial.config), *(getattr(trial, name) for name in TRIAL_COLUMNS[1:]))
                for trial in trials
            )
            return self._connection.executemany(_ADD_TRIAL, rows).rowcount

    def remove(self, task: int, trials: Iterable[Trial]) -> None:
        """Delete trials, and their task and machine if nothing is left of them."""
        with self.transaction():
            self._connection.executemany(
                "DELETE FROM trials WHERE task = ? AND config = ? AND version = ?",
                ((task, _text(trial.config), trial.version) for trial in trials),
            )
            if not self._rows("SELECT 1 FROM trials WHERE task = ? LIMIT 1", task):
                self._rows("DELETE FROM tasks WHERE id = ?", task)
                self._rows("DELETE FROM machines WHERE id NOT IN (SELECT machine FROM tasks)")

    def vacuum(self) -> None:
        self._rows("VACUUM")

    def _number(self, task: Task) -> int:
        machine, objective = task.machine, task.objective
        machine_number = self._row_of(
            "machines",
            {"model": machine.model, "target": machine.target.name, "threads": machine.threads},
            {"l1": machine.l1, "l2": machine.l2, "l3": machine.l3},
        )
        identity = {"problem": task.problem, "machine": machine_number, "compiler": task.compiler}
        return self._row_of("tasks", identity | objective.columns, {})

    def _row_of(self, table: str, identity: dict[str, object], details: dict[str, object]) -> int:
        """The number of the row with that identity, which is added if it is new."""
        values = identity | details
        marks = ", ".join("?" * len(values))
        self._rows(
            f"INSERT OR IGNORE INTO {table} ({', '.join(values)}) VALUES ({marks})",
            *values.values(),
        )
        where = " AND ".join(f"{column} = ?" for column in identity)
        return int(self._rows(f"SELECT id FROM {table} WHERE {where}", *identity.values())[0][0])


class MemoryDatabase(Database):
    def __init__(self) -> None:
        super().__init__("memory")

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(":memory:", isolation_level=None)


def _text(config: Config) -> str:
    return json.dumps(dict(config), sort_keys=True, separators=(",", ":"))
