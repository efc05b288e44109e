"""The database's format, and its errors."""

import json
import shutil
import sqlite3
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import pytest

from support.records import add_trials, all_trials
from tilewright.deploy.database import records
from tilewright.deploy.database import writing as writer
from tilewright.deploy.database.exchange import export_lines, import_file
from tilewright.deploy.database.records import Records, Task
from tilewright.deploy.database.writing import Database, MemoryDatabase
from tilewright.problems.errors import InputError, TilewrightError
from tilewright.targets import host
from tilewright.tuner.search.priors import shipped_logs

TEXT = "matmul 96x256:256x192"
FORMATS = Path(__file__).with_name("formats")


@pytest.fixture
def db(tmp_path):
    return tmp_path / "it's a #db?.db"


def lines_of(path, keep=None):
    with Records(path) as opened:
        return list(export_lines(opened, keep))


def test_the_named_compiler_is_the_installed_one():
    assert f"tvm {version('apache-tvm')}" == records.COMPILER


def test_trials_come_back_as_they_were_stored(db):
    assert add_trials(db, TEXT) == all_trials(db)


def test_the_later_measurement_stands_but_a_quick_one_never_replaces_a_finalist(db):
    [first] = add_trials(db, TEXT, 1)
    final = replace(first, confirmed=True, measured=2000.0)
    wrong = replace(first, status="wrong", measured=4000.0)
    with Database(db) as database:
        [task] = database.tasks().values()
        assert database.add(task, [final, replace(first, measured=3000.0)]) == 1
        assert all_trials(db) == [final]
        assert database.add(task, [wrong, final]) == 1
        assert all_trials(db) == [wrong]


@pytest.mark.parametrize("number", range(1, records.FORMAT + 1))
def test_a_stored_file_of_each_format_reads_and_migrates(tmp_path, number):
    db = Path(shutil.copy(FORMATS / f"{number}.db", tmp_path))
    expected = (FORMATS / f"{number}.jsonl").read_text().splitlines()
    Database(db).close()
    assert lines_of(db) == expected
    with Database(tmp_path / "new.db") as new:
        assert import_file(new, FORMATS / f"{number}.jsonl") == len(expected)
    assert lines_of(tmp_path / "new.db") == expected


def test_a_migration_keeps_the_trials_or_changes_nothing(db, monkeypatch):
    trials = add_trials(db, TEXT)
    for module in (records, writer):
        monkeypatch.setattr(module, "FORMAT", len(records.MIGRATIONS) + 1)
    script = "ALTER TABLE trials ADD COLUMN joules REAL"
    monkeypatch.setattr(writer, "MIGRATIONS", (*records.MIGRATIONS, f"{script}; nonsense"))
    with pytest.raises(TilewrightError, match="syntax error"):
        Database(db)
    monkeypatch.setattr(writer, "MIGRATIONS", (*records.MIGRATIONS, script))
    assert all_trials(db) == trials
    monkeypatch.undo()
    with pytest.raises(InputError, match="newer than format"):
        Records(db)


@pytest.mark.parametrize("opener", [Records, Database])
def test_other_files_are_refused_and_left_alone(tmp_path, opener):
    (tmp_path / "notes.txt").write_text("not a database\n" * 100)
    sqlite3.connect(tmp_path / "other.db").execute("CREATE TABLE t (x)").connection.close()
    add_trials(tmp_path / "cut.db", TEXT)
    (tmp_path / "cut.db").write_bytes((tmp_path / "cut.db").read_bytes()[:5000])
    causes = {"notes.txt": "not a database", "other.db": "not a tuning", "cut.db": "malformed"}
    for name, cause in causes.items():
        before = (tmp_path / name).read_bytes()
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            opener(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
    with pytest.raises(InputError, match="missing"):
        opener(tmp_path / "missing" / "tuning.db")


def test_a_full_disk_is_named_and_loses_nothing(db):
    trials = add_trials(db, TEXT)
    with Database(db) as database:
        database._rows("PRAGMA max_page_count = 1")  # SQLite then fails as it does on ENOSPC.
        more = [replace(trials[0], version=n) for n in range(100, 1000)]
        with pytest.raises(TilewrightError, match="disk is full"):
            database.add(Task("matmul 1x1:1x1", host.resolve()), more)
    assert all_trials(db) == trials


def test_a_writer_killed_inside_a_commit_leaves_a_readable_file(db):
    trials = add_trials(db, TEXT)
    script = (
        "import os, sqlite3, sys\n"
        "db = sqlite3.connect(sys.argv[1]); db.execute('PRAGMA cache_size = 1')\n"
        "db.execute('UPDATE trials SET speedup = 9, reason = zeroblob(100000)')\n"
        "os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", script, db])
    assert Path(f"{db}-journal").exists()
    with Records(db) as opened:
        assert opened.trials(1) == trials


def test_json_lines_survive_the_usual_ways_of_saving(db, tmp_path):
    add_trials(db, TEXT)
    lines, path = lines_of(db), tmp_path / "log.jsonl"
    path.write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(lines).encode())
    with Database(tmp_path / "copy.db") as copy:
        assert import_file(copy, path) == len(lines)
        assert import_file(copy, path) == 0
    assert lines_of(tmp_path / "copy.db") == lines


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seconds": "fast"}, "seconds"),
        ({"speedup": float("nan")}, "speedup"),
        ({"seconds": None}, "seconds"),
        ({"format": 99}, "newer"),
        ({"target": "z80"}, "z80"),
        ({"threads": 0}, "threads"),
        ({"version": 2**70}, "version"),
        ({"machine": "\ud800"}, "machine"),
        ({"config": {"schedule": "gemm", "rows": [1]}}, "knob"),
        (None, "not JSON"),
    ],
)
def test_a_bad_line_loses_only_itself(db, tmp_path, change, cause):
    add_trials(db, TEXT)
    *good, last = lines_of(db)
    bad = json.dumps(json.loads(last) | change) if change else last[:-40]
    (tmp_path / "log.jsonl").write_text("\n".join([*good, bad]))
    with pytest.warns(match=f"log.jsonl:{len(good) + 1}: .*{cause}"):
        assert import_file(MemoryDatabase(), tmp_path / "log.jsonl") == len(good)


def test_a_sample_keeps_the_winner_and_the_default(db):
    add_trials(db, TEXT, 20)
    speedups = [json.loads(line)["speedup"] for line in lines_of(db, keep=5)]
    assert len(speedups) == 5 and {1.0, 2.9} < set(speedups)


@pytest.mark.filterwarnings("error")
def test_the_shipped_logs_are_small_and_sound():
    assert sum(path.stat().st_size for path in shipped_logs()) <= 2_000_000
    for path in shipped_logs():
        assert import_file(MemoryDatabase(), path) > 0
