"""The commands lose no problem, no trial that they do not understand, and no file's mode."""

import ctypes
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from support.records import add_trials, all_trials
from tilewright import deploy
from tilewright.deploy.database.records import Objective, Task
from tilewright.deploy.database.writing import Database
from tilewright.deploy.files import write_whole
from tilewright.runtime.config import Config
from tilewright.targets import host

TEXT = "matmul 6x8:8x8"
AMBIGUOUS = 2


def test_export_keeps_problems_that_share_a_key(run):
    texts = [f"matmul --wtag={tag} 4x8:8x8" for tag in ("ab", "ba")]
    Path("model.txt").write_text("\n".join(texts))
    run("export -o out model.txt")
    library, kernel = ctypes.CDLL(os.path.abspath("out/libbundle.so")), ctypes.c_void_p()
    src, wei = np.eye(4, 8, dtype="f4"), np.arange(64, dtype="f4").reshape(8, 8)
    for text, order in zip(texts, "CF", strict=True):
        assert library.bundle_find(text.encode(), 0, ctypes.byref(kernel)) == 0
        tensors = src, np.array(wei, order=order), np.zeros((4, 8), "f4")
        library.bundle_run(
            kernel, (ctypes.c_void_p * 3)(*(t.ctypes.data for t in tensors)), None, None
        )
        np.testing.assert_array_equal(tensors[2], wei[:4])
        assert deploy.load("out").kernel(text).problem == tw.problem(text).text
    dims = (ctypes.c_int64 * 4)(4, 8, 8, 8)
    assert library.bundle_find_dims(b"matmul", dims, 4, 0, ctypes.byref(kernel)) == AMBIGUOUS


def test_a_range_in_another_layout_makes_dimensions_ambiguous(tmp_path):
    fixed = ["matmul --wtag=ba 4x8:8x8", "matmul --wtag=ab 5x8:8x8"]
    tw.export([*fixed, *tw.row_range(fixed[1], 2, 2)], tmp_path)
    find, kernel = ctypes.CDLL(str(tmp_path / "libbundle.so")).bundle_find_dims, ctypes.c_void_p()
    for rows, status in ((4, AMBIGUOUS), (5, 0), (6, 0)):
        dims = (ctypes.c_int64 * 4)(rows, 8, 8, 8)
        assert find(b"matmul", dims, 4, 0, ctypes.byref(kernel)) == status


@pytest.mark.parametrize("command", ["db export", "report"])
def test_output_keeps_its_mode_and_its_link(run, command):
    add_trials("tuning.db", TEXT)
    Path("real").touch()
    Path("real").chmod(0o640)
    Path("link").symlink_to("real")
    run(f"{command} -o link")
    assert Path("link").is_symlink() and "6x8:8x8" in Path("real").read_text()
    assert Path("real").stat().st_mode & 0o777 == 0o640
    assert sorted(os.listdir()) == ["link", "real", "tuning.db"]


def test_standard_output_is_written_where_it_stands(tmp_path):
    add_trials(db := tmp_path / "tuning.db", TEXT)
    (tmp_path / "all").write_text("first\n")
    with (tmp_path / "all").open("a") as appended:
        command = sys.executable, "-m", "tilewright", "report", "--db", db, "-o", "/dev/stdout"
        subprocess.run(command, stdout=appended, check=True)
    text = (tmp_path / "all").read_text()
    assert text.startswith("first\n<!") and text.rstrip().endswith("</html>")


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(ZeroDivisionError):
        write_whole(path, (str(1 / n) for n in (1, 0)))
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_pruning_keeps_what_may_be_a_newer_releases(run):
    [now] = add_trials("tuning.db", TEXT, 1)
    task, older = Task(tw.problem(TEXT).key, host.resolve()), replace(now, version=now.version - 1)
    changes = {"schedule": "future"}, {"colour": 1}, {"threads": 10**6}
    kept = [(task, replace(now, config=Config({**now.config, **each}))) for each in changes]
    kept += [(task, replace(now, version=now.version + 1))]
    kept += [(replace(task, compiler=name), older) for name in ("tvm 0.100.0", "tvm 1.0", "other")]
    kept += [(replace(task, problem="fft 8"), older)]
    with Database("tuning.db") as database:
        for each, trial in [*kept, (task, older), (replace(task, compiler="tvm 0.9.0"), now)]:
            database.add(each, [trial])
    assert run("db prune --stale --keep 1").stdout == "removed 2 trials\n"
    assert set(all_trials("tuning.db")) == {now, *(trial for _, trial in kept)}


def test_a_record_is_asked_for_by_its_objective(run):
    first, *_, warm = add_trials("tuning.db", TEXT)
    with Database("tuning.db") as database:
        task = Task(tw.problem(TEXT).key, host.resolve(), Objective(cold_cache=True))
        database.add(task, [replace(first, measured=5000.0)])
    for option, objective, trial in (("", "cold", first), ("--objective warm", "warm", warm)):
        [match] = run(f"query --json {option} {TEXT}")
        assert (match["objective"], match["config"]) == (objective, dict(trial.config))
    other = deploy.query("tuning.db", TEXT, objective="warm x4")
    assert other.kind == "nearest" and other.reason.endswith("another objective: cold, warm")
    with pytest.warns(match="tuned last, 'cold', not that of 'warm'"):
        deploy.lookup.tuned("tuning.db", tw.problem(TEXT), host.resolve())
    assert not run(f"export -o out --objective warm {TEXT}").stderr
    [kernel] = json.loads(Path("out/manifest.json").read_text())["kernels"]
    [part] = kernel["variants"][0]["parts"]
    assert (part["objective"], part["config"]) == ("warm", dict(warm.config))
