"""The tuning database: its format, its records, and reading them."""

import json
import os
import re
import sqlite3
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from functools import lru_cache
from pathlib import Path
from typing import Any, Self, TypeAlias

from tilewright.problems.errors import InputError, TilewrightError
from tilewright.problems.parser import parse
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.runtime.module_cache import COMPILER
from tilewright.schedules.composite.range.space import RangeSpace
from tilewright.schedules.space import Space
from tilewright.targets.machine import Machine
from tilewright.targets.target import target_named

FilePath: TypeAlias = str | os.PathLike[str]

APPLICATION_ID = int.from_bytes(b"TlWr")

MIGRATIONS = (
    """
    CREATE TABLE machines (
        id INTEGER PRIMARY KEY,
        model TEXT NOT NULL, target TEXT NOT NULL, threads INTEGER NOT NULL,
        l1 INTEGER NOT NULL, l2 INTEGER NOT NULL, l3 INTEGER NOT NULL,
        UNIQUE (model, target, threads)
    );
    CREATE TABLE tasks (
        id INTEGER PRIMARY KEY,
        problem TEXT NOT NULL, machine INTEGER NOT NULL REFERENCES machines,
        cold_cache INTEGER NOT NULL, instances INTEGER NOT NULL, compiler TEXT NOT NULL,
        peak REAL NOT NULL DEFAULT 0, bandwidth REAL NOT NULL DEFAULT 0,
        UNIQUE (problem, machine, cold_cache, instances, compiler)
    );
    CREATE TABLE trials (
        id INTEGER PRIMARY KEY,
        task INTEGER NOT NULL REFERENCES tasks,
        config TEXT NOT NULL, version INTEGER NOT NULL,
        status TEXT NOT NULL, reason TEXT NOT NULL, instructions TEXT NOT NULL,
        seconds REAL, speedup REAL, spread REAL, error REAL, predicted REAL,
        confirmed INTEGER NOT NULL, measured REAL NOT NULL,
        UNIQUE (task, config, version)
    );
    CREATE INDEX ranking ON trials (task, confirmed DESC, speedup DESC) WHERE status = 'ok'
    """,
)
"""Format N is what the first N scripts make. A released script never changes."""

FORMAT = len(MIGRATIONS)

_BUSY_SECONDS = 60
_BAD_FILE = ("SQLITE_NOTADB", "SQLITE_CORRUPT", "SQLITE_CANTOPEN", "SQLITE_READONLY")


@dataclass(frozen=True)
class Objective:
    """The conditions of timing: caches emptied before each call, and copies running at once.

    `in_context`, a kernel's weights are only as warm as a model of that `footprint` leaves them.
    """

    cold_cache: bool = False
    instances: int = 1
    in_context: bool = False
    footprint: int | None = field(default=None, compare=False)

    def __str__(self) -> str:
        if self.in_context:
            return "context"
        cache = "cold" if self.cold_cache else "warm"
        return cache if self.instances == 1 else f"{cache} x{self.instances}"

    @classmethod
    def named(cls, text: object) -> Self:
        """From its text, as `db list` prints it."""
        if (word := str(text).strip().lower()) == "context":
            return cls(in_context=True)
        found = re.fullmatch(r"(warm|cold)(?: ?x([1-9][0-9]{0,8}))?", word)
        if not found:
            raise InputError(
                f"{text!r} is not an objective; use warm, cold, context, or such as 'warm x4'"
            )
        return cls(found[1] == "cold", int(found[2] or 1))

    @property
    def columns(self) -> dict[str, int]:
        """As a database holds it, where `cold_cache` is 2 for weights alone."""
        return {
            "cold_cache": 2 if self.in_context else self.cold_cache,
            "instances": self.instances,
        }


IN_CONTEXT = Objective(in_context=True)


@dataclass(frozen=True)
class Task:
    """What the trials of one search have in common. `problem` is a problem's key."""

    problem: str
    machine: Machine
    objective: Objective = Objective()
    compiler: str = COMPILER

    @property
    def identity(self) -> tuple[object, ...]:
        return self.problem, identity(self.machine), self.objective, self.compiler

    @property
    def is_network(self) -> bool:
        """Whether it is a whole model's or graph's, whose key only names it."""
        return self.problem.startswith("graph ")

    @property
    def parsed(self) -> Problem | None:
        """Its problem, unless this release or this machine cannot take that."""
        return _parsed(self.problem)


@lru_cache(maxsize=16384)
def _parsed(key: str) -> Problem | None:
    try:
        return parse(key)
    except InputError:
        return None


def identity(machine: Machine) -> tuple[str, str, int]:
    """What makes two machines one. Cache sizes do not: virtual machines misreport them."""
    return machine.model, machine.target.name, machine.threads


@dataclass(frozen=True)
class Roof:
    """The operations and bytes a second that probes reached on a task's machine; 0 if unknown."""

    peak: float = 0.0
    bandwidth: float = 0.0


@dataclass(frozen=True)
class Trial:
    """One config, checked and timed under `version` of its schedule.

    `status` is ok, wrong, failed, crashed or timeout. `speedup` is over the default config, timed
    in alternation, so it compares across runs where `seconds` drifts. A `confirmed` trial was
    timed again as a finalist, and outranks all that were not. `measured` is a Unix time.
    """

    config: Config
    version: int
    status: str = "ok"
    reason: str = ""
    instructions: str = ""
    seconds: float | None = None
    speedup: float | None = None
    spread: float | None = None
    error: float | None = None
    predicted: float | None = None
    confirmed: bool = False
    measured: float = 0.0

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def rank(self) -> tuple[bool, bool, float]:
        """The greatest wins."""
        return self.ok, self.confirmed, self.speedup or 0.0


TRIAL_COLUMNS = tuple(each.name for each in fields(Trial))


def checked_config(values: object) -> Config:
    """A config from decoded JSON."""
    if not isinstance(values, dict) or "schedule" not in values:
        raise InputError("a config must be an object that names its schedule")
    if not all(type(value) in (int, str) for value in values.values()):
        raise InputError("a knob must be an integer or a string")
    return Config(values)


def in_order(config: Config, spaces: Sequence[Space]) -> Config:
    """A stored config, whose knobs are sorted by name, in the order that they are declared."""
    space = next(space for space in spaces if space.name == config["schedule"])
    if isinstance(space, RangeSpace):
        parts = space.parted(config)
        return space.listed([(part, in_order(own, space.spaces_at(part))) for part, own in parts])
    return Config({name: config[name] for name in ("schedule", *space.knobs)})


def staleness(task: Task, trial: Trial, spaces: Sequence[Space]) -> str:
    """Why a trial says nothing of what its config builds today, or "" if it is current."""
    space = next((space for space in spaces if space.name == trial.config["schedule"]), None)
    if task.compiler != COMPILER:
        return f"built by {task.compiler}, not {COMPILER}"
    if task.is_network and not spaces:  # Only `networks.py`, which has the network, can tell.
        return ""
    if space is None:
        return f"schedule {trial.config['schedule']} does not take this problem"
    if isinstance(space, RangeSpace):
        is_current = space.is_legal(trial.config) and trial.version == space.version_of(
            trial.config
        )
        return "" if is_current else "the schedule of one of its parts has changed"
    if trial.version != space.version and trial.version != (now := space.version_of(trial.config)):
        return f"version {trial.version} of schedule {space.name}, not {now}"
    if unknown := trial.config.keys() - space.knobs.keys() - {"schedule"}:
        return f"unknown knob {min(unknown)}"
    for name, knob in space.knobs.items():
        if name not in trial.config or trial.config[name] not in knob.values(space, trial.config):
            return f"not a legal value of {name}"
    return ""


def is_superseded(task: Task, trial: Trial, spaces: Sequence[Space]) -> bool:
    """Whether a trial is known to be of an earlier release, rather than merely not of this one."""
    versions = [space.version for space in spaces if space.name == trial.config["schedule"]]
    theirs, ours = _release(task.compiler), _release(COMPILER)
    if not (versions and theirs) or trial.version > versions[0] or theirs > ours:
        return False
    return trial.version < versions[0] or theirs < ours


def _release(compiler: str) -> list[int]:
    """Empty unless the compiler is a release of TVM."""
    found = re.fullmatch(r"tvm (\d{1,9}(?:\.\d{1,9}){0,2})(?:\.post(\d{1,9}))?", compiler)
    return [*map(int, f"{found[1]}.0.0".split(".")[:3]), int(found[2] or 0)] if found else []


class Records:
    """A database, open for reading. A file of no bytes is a database with no records."""

    def __init__(self, path: FilePath) -> None:
        self.path = Path(path)
        with self._explained():
            self._connection = self._connect()
        try:
            self._check_format()
        except BaseException:
            self.close()
            raise

    def _connect(self) -> sqlite3.Connection:
        if not self.path.exists():
            raise InputError(f"{self.path}: no such database; `tilewright tune` makes one")
        # Not mode=ro, which could not roll back the last commit of a tuner that was killed in it.
        connection = self._open("rw")
        connection.execute("PRAGMA query_only = 1")
        return connection

    def _open(self, mode: str) -> sqlite3.Connection:
        uri = f"{self.path.absolute().as_uri()}?mode={mode}"
        return sqlite3.connect(uri, _BUSY_SECONDS, isolation_level=None, uri=True)

    def _check_format(self) -> None:
        # In this order, a writer that makes the database meanwhile cannot make it look foreign.
        [(tables,)] = self._rows("SELECT count(*) FROM sqlite_master")
        [(self.format,)] = self._rows("PRAGMA user_version")
        [(application,)] = self._rows("PRAGMA application_id")
        if application != APPLICATION_ID and (application or tables or self.format):
            raise InputError(f"{self.path}: an SQLite file, but not a tuning database")
        if self.format > FORMAT:
            raise InputError(
                f"{self.path}: database format {self.format} is newer than format {FORMAT},"
                " which this release reads; upgrade Tilewright"
            )

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            bad_file = getattr(error, "sqlite_errorname", "").startswith(_BAD_FILE)
            raise (InputError if bad_file else TilewrightError)(f"{self.path}: {error}") from None

    def _rows(self, statement: str, *values: object) -> list[Any]:
        with self._explained():
            return self._connection.execute(statement, values).fetchall()

    def skip(self, what: str, why: object) -> None:
        warnings.warn(f"{self.path}: skipped a record of {what}: {why}", stacklevel=2)

    def machines(self) -> list[Machine]:
        """Every machine, the latest to join first."""
        columns = "model, target, threads, l1, l2, l3"
        rows = self._rows(f"SELECT {columns} FROM machines ORDER BY id DESC") if self.format else []
        return [machine for row in rows if (machine := self._machine(*row))]

    def _machine(self, model: str, target: str, *sizes: int) -> Machine | None:
        try:
            return Machine(model, target_named(target), *sizes)
        except (InputError, TypeError) as error:
            self.skip(model, error)
            return None

    def tasks(
        self, problem: str | None = None, driver: str | None = None, ranged: bool = False
    ) -> dict[int, Task]:
        """Tasks by their number: all, or those of one problem's key, or of one driver.

        `ranged` leaves out those whose text declares no size.
        """
        if not self.format:
            return {}
        where, values = "1", list[str]()
        if problem is not None:
            where, values = "problem = ?", [problem]
        elif driver is not None:
            where, values = "problem BETWEEN ? AND ?", [f"{driver} ", f"{driver}!"]
        if ranged:
            where += " AND (instr(problem, ' --size=') OR instr(problem, ' --runtime_dims_masks='))"
        rows = self._rows(
            "SELECT tasks.id, problem, cold_cache, instances, compiler,"
            " model, target, threads, l1, l2, l3"
            f" FROM tasks JOIN machines ON machine = machines.id WHERE {where} ORDER BY tasks.id",
            *values,
        )
        return {
            number: Task(key, machine, Objective(cold == 1, instances, cold == 2), compiler)
            for number, key, cold, instances, compiler, *described in rows
            if (machine := self._machine(*described))
        }

    def roof(self, task: int) -> Roof:
        return Roof(*self._rows("SELECT peak, bandwidth FROM tasks WHERE id = ?", task)[0])

    def trials(self, task: int) -> list[Trial]:
        """A task's trials in the order that they were first made."""
        return list(self._trials("task = ? ORDER BY id", task))

    def ranking(self, task: int) -> Iterator[Trial]:
        """A task's working trials, the best first, read only as far as they are wanted."""
        order = "task = ? AND status = 'ok' ORDER BY confirmed DESC, speedup DESC"
        yield from self._trials(f"{order} LIMIT 1", task)
        yield from self._trials(f"{order} LIMIT -1 OFFSET 1", task)

    def _trials(self, where: str, task: int) -> Iterator[Trial]:
        statement = f"SELECT {', '.join(TRIAL_COLUMNS)} FROM trials WHERE {where}"
        for row in self._rows(statement, task):
            values = dict(zip(TRIAL_COLUMNS, row, strict=True))
            try:
                values["config"] = checked_config(json.loads(values["config"]))
            except ValueError as error:
                self.skip(f"task {task}", f"its config is unreadable ({error})")
                continue
            values["confirmed"] = bool(values["confirmed"])
            yield Trial(**values)
