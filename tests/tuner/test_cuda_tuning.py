"""Tuning on a GPU."""

from collections import Counter

import pytest

from support import machine_or_skip
from support.records import all_trials
from tilewright import deploy
from tilewright.problems import parse
from tilewright.tuner.measure.measurer import Setup
from tilewright.tuner.search.tasks import Budget
from tilewright.tuner.session import Session

pytestmark = pytest.mark.gpu


def test_an_illegal_access_or_a_hang_costs_one_worker(tmp_path, monkeypatch):
    machine_or_skip("cuda")
    monkeypatch.setenv("FAULTS", str(tmp_path))
    problem, db = parse("eltwise --alg=relu 4096"), tmp_path / "tuning.db"
    setup = Setup("cuda", build="support.cuda_faults:build", timeout=8)
    [result] = Session({problem: 1}, db, setup, Budget.of(5, None), logs=()).run_here()
    trials = all_trials(db)
    assert Counter(trial.status for trial in trials) == {"ok": 3, "crashed": 1, "timeout": 1}
    assert any("ILLEGAL_ADDRESS" in trial.reason for trial in trials)
    assert deploy.query(db, problem, target="cuda").config == result.config
