"""Trials as JSON Lines: each line stands alone, and the same records give the same bytes."""

import json
import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tilewright.deploy.database.records import (
    IN_CONTEXT,
    TRIAL_COLUMNS,
    Objective,
    Records,
    Roof,
    Task,
    Trial,
    checked_config,
)
from tilewright.deploy.database.writing import Database
from tilewright.problems.errors import InputError
from tilewright.runtime.portable.manifest import JsonObject
from tilewright.targets.machine import Machine
from tilewright.targets.target import target_named

FORMAT = 1

Found = dict[Task, tuple[list[Trial], list[Roof]]]

_STATUSES = ("ok", "wrong", "failed", "crashed", "timeout")
_BLANK = Trial(checked_config({"schedule": ""}), 0)


def export_lines(records: Records, keep: int | None = None) -> Iterator[str]:
    """Every trial; or for each task the `keep` that teach most: the best, and a spread."""
    for number, task in sorted(records.tasks().items(), key=lambda item: repr(_context(item[1]))):
        trials, roof = records.trials(number), records.roof(number)
        if keep is not None:
            chosen = set(sample(trials, keep))
            trials = [trial for trial in trials if trial in chosen]
        for position, trial in enumerate(trials):
            record = {"format": FORMAT, **_context(task), "config": dict(trial.config)}
            for name in TRIAL_COLUMNS[1:]:
                if name in ("version", "status") or getattr(trial, name) != getattr(_BLANK, name):
                    record[name] = getattr(trial, name)
            if position == 0:
                record |= {name: round(value) for name, value in asdict(roof).items() if value}
            yield json.dumps(record, separators=(",", ":"))


def sample(trials: Iterable[Trial], count: int) -> list[Trial]:
    """The winner, the baseline and the runners-up for a third; then the rest at even steps."""
    ranked = sorted(trials, key=lambda trial: trial.rank, reverse=True)
    ranked[1:] = sorted(ranked[1:], key=lambda trial: trial.speedup != 1)
    best = min(count, max(2, count // 3))
    rest, budget = ranked[best:], count - best
    if len(rest) > budget:
        rest = [rest[i * len(rest) // budget] for i in range(budget)]
    return ranked[:best] + rest


def import_file(database: Database, path: Path) -> int:
    """Add a file's trials, and return how many were news."""
    return store(database, read_file(path))


def store(database: Database, found: Found) -> int:
    with database.transaction():
        return sum(
            database.add(task, trials, max(roofs, key=lambda roof: (roof.peak, roof.bandwidth)))
            for task, (trials, roofs) in found.items()
        )


def read_file(path: Path) -> Found:
    """A bad line is lost, with a warning."""
    found: Found = {}
    faults = []
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    task, trial, roof = _decoded(json.loads(line))
                    trials, roofs = found.setdefault(task, ([], []))
                    trials.append(trial)
                    roofs.append(roof)
            except (ValueError, RecursionError) as error:
                faults.append(f"{path}:{number}: {_explained(error)}")
    if faults and not found:
        raise InputError(f"{faults[0]}; expected the lines that `tilewright db export` writes")
    for fault in faults:
        warnings.warn(f"skipped {fault}", stacklevel=2)
    return found


def _explained(error: Exception) -> str:
    return f"not JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else str(error)


def _context(task: Task) -> JsonObject:
    machine = task.machine
    context = {
        "problem": task.problem,
        "machine": machine.model,
        "target": machine.target.name,
        "threads": machine.threads,
        "caches": [machine.l1, machine.l2, machine.l3],
        "compiler": task.compiler,
    }
    if task.objective.in_context:
        return context | {"in_context": True}
    return context if task.objective == Objective() else context | task.objective.columns


def _decoded(record: object) -> tuple[Task, Trial, Roof]:
    if not isinstance(record, dict):
        raise InputError("not a JSON object")

    def field(name: str, kind: type, default: object = ..., least: float = 0) -> Any:
        value = record.get(name, default)
        if value is ...:
            raise InputError(f"no {name}")
        return value if value is default else _checked(name, value, kind, least)

    if field("format", int) > FORMAT:
        raise InputError(f"format {record['format']} is newer than this release's, {FORMAT}")
    caches = [_checked("caches", size, int, 0) for size in field("caches", list)[:3]]
    target, threads = target_named(field("target", str)), field("threads", int, least=1)
    machine = Machine(field("machine", str), target, threads, *caches)
    objective = Objective(field("cold_cache", bool, False), field("instances", int, 1, least=1))
    objective = IN_CONTEXT if field("in_context", bool, False) else objective
    if (status := field("status", str)) not in _STATUSES:
        raise InputError(f"status {status!r} is not one of {', '.join(_STATUSES)}")
    if_ok = ... if status == "ok" else None
    trial = Trial(
        checked_config(field("config", dict)),
        field("version", int),
        status,
        field("reason", str, ""),
        field("instructions", str, ""),
        field("seconds", float, if_ok, least=1e-12),
        field("speedup", float, if_ok, least=1e-12),
        field("spread", float, None),
        field("error", float, None),
        field("predicted", float, None, least=-math.inf),
        field("confirmed", bool, False),
        field("measured", float, 0.0),
    )
    task = Task(field("problem", str), machine, objective, field("compiler", str))
    return task, trial, Roof(field("peak", float, 0.0), field("bandwidth", float, 0.0))


def _checked(name: str, value: Any, kind: type, least: float) -> Any:
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise InputError(f"{name} is {value!r}, not of type {kind.__name__}")
    if kind in (int, float) and not least <= value < 2**63:
        raise InputError(f"{name} is {value!r}, which is out of range")
    if kind is str and not value.isprintable():
        raise InputError(f"{name} is {value!r}, which is not printable")
    return float(value) if kind is float else value
