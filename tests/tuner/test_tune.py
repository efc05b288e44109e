"""The tuner with real workers: bad candidates, kills and colliding writers."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from support import faults
from support.records import all_trials
from tilewright import deploy
from tilewright.deploy.database.records import Records
from tilewright.problems import parse
from tilewright.targets import host
from tilewright.targets.instructions import MMAS
from tilewright.targets.target import CPU_TARGETS
from tilewright.tuner.measure import probe
from tilewright.tuner.measure.measurer import Setup
from tilewright.tuner.search.tasks import Budget
from tilewright.tuner.session import Session


@pytest.fixture
def db(tmp_path):
    return tmp_path / "tuning.db"


def test_bad_candidates_are_recorded_and_the_search_goes_on(db, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULTS", str(tmp_path))
    setup = Setup(threads=1, build="support.faults:build", timeout=5)
    [result] = Session(
        {parse(faults.PROBLEM): 1}, db, setup, Budget.of(9, None), logs=()
    ).run_here()
    trials = all_trials(db)
    statuses = Counter(trial.status for trial in trials)
    assert statuses == {"ok": 3, "wrong": 3, "failed": 1, "crashed": 1, "timeout": 1}
    reasons = " ".join(trial.reason for trial in trials)
    for reason in (
        "gave up",
        "1024 of 2048",
        "outside the elements",
        "Segmentation",
        "no end in 5",
    ):
        assert reason in reasons
    assert (result.failures, result.speedup >= 1) == (6, True)
    assert deploy.query(db, faults.PROBLEM, threads=1).config == result.config


def test_a_tuned_kernel_under_a_sum_gives_the_same_on_every_call(db):
    text = "matmul --attr-post-ops=sum 24x40:40x48"
    [result] = tw.tune([text, text], db, trials=3, progress=False)
    assert (result.weight, result.trials, result.failures) == (2, 3, 0)
    assert result.share > 0 and result.speedup >= 1
    finalists = [trial for trial in all_trials(db) if trial.confirmed]
    assert len(finalists) == 3 and all(t.spread >= 0 and t.error < 1e-5 for t in finalists)
    kernel = tw.compile(text, db=db)
    assert (kernel.match, kernel.config) == ("exact", result.config)
    src, wei = np.ones((24, 40), np.float32), np.ones((40, 48), np.float32)
    for _ in range(2):
        assert (kernel(src=src, wei=wei, dst=np.ones((24, 48), np.float32)) == 41).all()


def test_cold_instances_on_chosen_cores_are_their_own_task(db):
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        pytest.skip("two instances need two cores")
    how = {"cold_cache": True, "instances": 2, "cores": cores, "progress": False}
    [result] = tw.tune("matmul 8x64:64x64", db, trials=2, **how)
    assert (result.machine.threads, result.failures) == (1, 0)
    with Records(db) as records:
        assert [str(task.objective) for task in records.tasks().values()] == ["cold x2"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"trials": -1}, "trials"),
        ({"trials": 1.5}, "trials"),
        ({"time": float("nan")}, "time"),
        ({"instances": 100000}, "exceed"),
        ({"cores": [100000]}, "core 100000"),
        ({"target": "z80"}, "z80"),
    ],
)
def test_bad_arguments_leave_no_database(db, arguments, cause):
    with pytest.raises(tw.InputError, match=cause):
        tw.tune("matmul 2x2:2x2", db, **arguments)
    assert not db.exists()


def start_tuner(db, shape, trials):
    core = str(min(os.sched_getaffinity(0)))
    arguments = ["--db", db, "--cores", core, "--trials", str(trials), "matmul", shape]
    command = [sys.executable, "-m", "tilewright", "tune", *arguments]
    # A shell's background job hands down an ignored SIGINT.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, preexec_fn=heed, **pipes)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def trials_of(db, shape):
    if not db.exists():
        return []
    with Records(db) as records:
        return [
            t for task in records.tasks(parse(f"matmul {shape}").key) for t in records.trials(task)
        ]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_four_writers_on_a_new_path_of_which_one_is_killed_and_one_interrupted(db):
    budgets = {"32x32:32x64": 999, "33x32:32x64": 999, "34x32:32x64": 2, "35x32:32x64": 2}
    tuners = {shape: start_tuner(db, shape, trials) for shape, trials in budgets.items()}
    try:
        for shape, number in zip(budgets, (signal.SIGKILL, signal.SIGINT), strict=False):
            seen, tuner = wait_for(lambda shape=shape: trials_of(db, shape)), tuners.pop(shape)
            workers = [pid for pid in os.listdir("/proc") if parent_of(pid) == tuner.pid]
            tuner.send_signal(number)
            message = tuner.communicate()[1]
            assert "Traceback" not in message
            assert number == signal.SIGKILL or (tuner.returncode, "stored" in message) == (
                130,
                True,
            )
            assert workers and wait_for(lambda workers=workers: not any(map(is_running, workers)))
            assert trials_of(db, shape)[: len(seen)] == seen
        for shape, tuner in tuners.items():
            message = tuner.communicate()[1]
            assert tuner.returncode == 0, message
            assert len(trials_of(db, shape)) == 2
    finally:
        for tuner in tuners.values():
            tuner.kill()


def parent_of(pid):
    try:
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])
    except OSError:
        return None


def test_the_probe_keeps_its_best_and_has_no_figure_for_the_unknown():
    machine = host.resolve(threads=1)
    first = probe.peak(machine, "fma")
    assert 0 < first <= probe.peak(machine, "fma")
    assert probe.peak(machine, "abacus") == 0


@pytest.mark.parametrize("target", CPU_TARGETS.values(), ids=str)
def test_every_dot_has_a_probe_that_assembles(target, tmp_path):
    if not (compiler := shutil.which(f"{target.architecture}-linux-gnu-gcc")):
        pytest.skip(f"no compiler for {target.architecture}")
    source = Path(probe.__file__).with_suffix(".c")
    for mma in (each for each in MMAS.values() if each.runs_on(target)):
        flags = ["-fopenmp", *probe.compiler_flags(target, mma)]
        assert subprocess.run([compiler, "-c", source, *flags], cwd=tmp_path).returncode == 0
