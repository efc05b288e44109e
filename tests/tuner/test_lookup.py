"""Queries: what counts as exact, and what is offered when nothing is."""

import sqlite3
import subprocess
import sys
from dataclasses import replace

import pytest

from support.records import add_trials
from tilewright import deploy
from tilewright.deploy.database.records import Objective, Task
from tilewright.deploy.database.writing import Database
from tilewright.deploy.lookup import winners
from tilewright.problems import parse
from tilewright.problems.errors import InputError
from tilewright.runtime.config import Config
from tilewright.schedules.registry import space_of
from tilewright.targets import host
from tilewright.targets.machine import Machine
from tilewright.targets.target import CPU_TARGETS

TEXT = "matmul 96x256:256x192"
SERVER = Machine("Server's CPU", CPU_TARGETS["avx512"], 4)


@pytest.fixture
def db(tmp_path):
    return tmp_path / "tuning.db"


def add(db, trial):
    with Database(db) as database:
        database.add(Task(parse(TEXT).key, host.resolve()), [trial])


def test_an_exact_match_is_the_fastest_trial_under_any_spelling(db):
    best = add_trials(db, TEXT)[-1]
    match = deploy.query(db, "--matmul --dt=f32 --wtag=ba 96x256:256x192_nlayer")
    assert (match.kind, match.config, match.seconds) == ("exact", best.config, best.seconds)
    assert match.machine == host.resolve()


def test_a_finalist_outranks_a_lucky_timing_and_a_failure_never_wins(db):
    trials = add_trials(db, TEXT)
    add(db, replace(trials[2], confirmed=True))
    add(db, replace(trials[3], confirmed=True, status="wrong", measured=2000.0))
    assert deploy.query(db, TEXT).config == trials[2].config


def test_a_record_belongs_to_its_machine(db):
    add_trials(db, TEXT, machine=SERVER)
    assert deploy.query(db, TEXT, machine=SERVER.model).kind == "exact"
    assert deploy.query(db, TEXT, machine=SERVER.model, target="avx512", threads=4).kind == "exact"
    for other in (
        {},
        {"machine": "another"},
        {"machine": SERVER.model, "target": "avx2"},
        {"machine": SERVER.model, "threads": 2},
    ):
        match = deploy.query(db, TEXT, **other)
        assert match.kind != "exact" and match.seconds is None
        assert "another machine" in match.reason


def test_a_record_of_another_compiler_is_only_near(db):
    best = add_trials(db, TEXT, compiler="tvm 0.1")[-1]
    match = deploy.query(db, TEXT)
    assert (match.kind, match.config, match.seconds) == ("nearest", best.config, None)
    assert "tvm 0.1" in match.reason


def test_a_record_of_another_schedule_version_is_passed_over(db):
    best = add_trials(db, TEXT)[-1]
    add(db, replace(best, version=best.version + 1, speedup=9.0, seconds=1e-9))
    assert deploy.query(db, TEXT).seconds == best.seconds


def test_a_bad_record_loses_only_itself(db):
    *_, second, best = add_trials(db, TEXT)
    add(db, replace(best, config=Config({**best.config, "colour": 1}), speedup=9.0))
    with pytest.warns(match="unknown knob colour"):
        assert deploy.query(db, TEXT).config == best.config
    with sqlite3.connect(db) as connection:
        connection.execute(
            "UPDATE trials SET config = '{' || id WHERE speedup >= ?", [best.speedup]
        )
    with pytest.warns(match="unreadable"):
        assert deploy.query(db, TEXT).config == second.config


@pytest.mark.parametrize("shape", ["100x250:250x200", "3x250:250x190", "2x90x256:2x256x17"])
def test_nearest_is_legal_and_names_the_closest_record(db, shape):
    for text in ("matmul 2048x4096:4096x4096", TEXT, f"matmul --dt=bf16 {shape}"):
        add_trials(db, text)
    match = deploy.query(db, f"matmul {shape}")
    assert (match.kind, match.source, match.seconds) == ("nearest", parse(TEXT).key, None)
    assert match.config in space_of(parse(f"matmul {shape}"), host.resolve(), match.config)
    assert deploy.query(db, f"matmul {shape}", strict=True).kind == "none"


def test_none_and_misses(db, tmp_path, monkeypatch):
    add_trials(db, TEXT)
    monkeypatch.setenv("TILEWRIGHT_MISSES", str(tmp_path / "misses.txt"))
    deploy.query(db, TEXT)
    match = deploy.query(db, "eltwise 4x4")
    assert (match.kind, match.config, match.machine) == ("none", None, None)
    assert (tmp_path / "misses.txt").read_text() == f"{parse('eltwise 4x4')}\n"


def test_the_objective_tuned_last_answers(db):
    trials = add_trials(db, TEXT)
    with Database(db) as database:
        cold = Task(parse(TEXT).key, host.resolve(), Objective(cold_cache=True))
        database.add(cold, [replace(trials[0], measured=5000.0)])
    assert deploy.query(db, TEXT).config == trials[0].config


def test_winners_has_one_for_each_machine_of_a_target(db):
    for machine in (
        SERVER,
        replace(SERVER, model="B"),
        replace(SERVER, target=CPU_TARGETS["avx2"]),
    ):
        add_trials(db, TEXT, machine=machine)
    assert [m.machine.model for m in winners(db, TEXT, SERVER.target)] == ["B", SERVER.model]


def test_a_query_writes_nothing_and_reads_beside_a_writer(db):
    with pytest.raises(InputError, match="no such database"):
        deploy.query(db, TEXT)
    best = add_trials(db, TEXT)[-1]
    before = db.read_bytes()
    with Database(db) as database:
        db.chmod(0o444)
        assert deploy.query(db, TEXT).kind == "exact"
        assert db.read_bytes() == before and list(db.parent.iterdir()) == [db]
        with database.transaction():
            database.remove(1, [best])
            assert deploy.query(db, TEXT).config == best.config


def test_a_query_imports_no_compiler(db):
    add_trials(db, TEXT)
    script = (
        "import sys; from tilewright import deploy\n"
        "print(deploy.query(*sys.argv[1:]).kind, {'tvm', 'xgboost'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, db, TEXT]) == b"exact set()\n"
