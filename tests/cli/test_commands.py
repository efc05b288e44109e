"""The commands that take problems."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.records import add_trials
from tilewright import deploy
from tilewright.cli import survey
from tilewright.problems import parse
from tilewright.targets import host
from tilewright.targets.target import CPU_TARGETS

MATMUL, ELTWISE = parse("matmul 24x40:40x48").key, parse("eltwise --alg=tanh 3x50").key
WORKLOAD = f"\ufeff{MATMUL}\r\n\r\nMATMUL\t24x40:40x48\r\n{ELTWISE}\r\nzeropad 4x4\r\n"


@pytest.fixture
def workload(run):
    Path("model.txt").write_text(WORKLOAD, newline="")


def test_tune_query_bench_export_and_recheck(run, workload):
    tuned = run("tune --trials 2 model.txt")
    assert "skipped model.txt:5: zeropad" in tuned.stderr and "tuning" in tuned.stderr
    *_, matmul, eltwise, total, _ = (line.split() for line in tuned.stdout.splitlines())
    assert (matmul[:2], eltwise[:2], total[0]) == (["2", "2"], ["1", "2"], "4")

    matches = run("query --json model.txt")
    assert [(m["problem"], m["kind"]) for m in matches] == [(MATMUL, "exact"), (ELTWISE, "exact")]
    assert matches[0]["machine"] == host.model() and matches[0]["seconds"] > 0

    known, new = run(f"bench --json --cold-cache {MATMUL} 8x8:8x8")
    assert (known["kind"], known["config"], new["kind"]) == (
        "exact",
        matches[0]["config"],
        "default",
    )
    assert all(known[name] > 0 for name in ("seconds", "creation_seconds", "packed_bytes"))

    exported = run("export -o bundle model.txt matmul 8x8:8x8")
    assert "no record for 1 of them" in exported.stderr
    assert dict(deploy.load("bundle").kernel(MATMUL).config) == matches[0]["config"]

    Path("old.jsonl").write_text(run("db export").stdout.replace('"tvm 0', '"tvm -0'))
    run("db import --db old.db old.jsonl")
    assert "stale" in run(f"query --db old.db --strict {MATMUL}", status=1).stdout
    assert "2 tasks of this machine; 0 failed" in run("db recheck --db old.db").stdout
    run(f"query --db old.db --strict {MATMUL}")


def test_check_counts_and_gives_the_reason_for_each_skip(run, workload):
    *lines, summary = run("check --configs 1 model.txt").stdout.splitlines()
    assert summary == "2 passed, 0 failed, 1 skipped"
    assert lines[0].startswith("skipped zeropad 4x4: ") and "not supported" in lines[0]


def test_check_fails_on_a_wrong_kernel(run, monkeypatch):
    Path("sitecustomize.py").write_text(
        "from tilewright.kernels.reference import REFERENCES\n"
        "right = REFERENCES['matmul']\n"
        "REFERENCES['matmul'] = lambda p, x: right(p, x | {'src': x['src'] * 1.001})\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    [line] = run(f"check --json {MATMUL}", status=1)
    assert line["status"] == "failed" and "elements are wrong" in line["reason"]


def test_check_samples_by_seed_and_skips_a_target_that_the_host_lacks(run):
    foreign = next(name for name, target in CPU_TARGETS.items() if host.refusal(target))
    command = f"check --target {foreign} --sample 3 --json matmul " + " ".join(
        f"{rows}x4:4x4" for rows in range(1, 30)
    )
    first, again, other = (run(f"{command} --seed {seed}") for seed in (1, 1, 2))
    assert len(first) == 3 and first == again != other
    assert all(line["status"] == "skipped" and foreign in line["reason"] for line in first)
    run(f"{command} --strict", status=2)


def test_list_gives_each_key_once_with_its_weight(run, workload):
    assert run("list model.txt").stdout.splitlines() == [MATMUL, ELTWISE]
    assert [line["weight"] for line in run("list --json model.txt")] == [2, 1]
    assert len(run("list --matmul --dt=f32,bf16 -v1 2x2:2x2 3x3:3x3").stdout.splitlines()) == 4
    assert "zeropad" in run("list --strict model.txt", status=2).stderr


def test_query_statuses(run):
    add_trials("tuning.db", MATMUL)
    [near] = run("query --json matmul 25x40:40x48")
    assert (near["kind"], near["source"], near["seconds"]) == ("nearest", MATMUL, None)
    assert run("query --json --strict matmul 25x40:40x48", status=1)[0]["kind"] == "none"
    assert run(f"query {ELTWISE}", status=1).stdout.startswith("none")
    assert len(run(f"query --json --rows 1:16 {MATMUL}")) == 3


def test_show(run):
    shown = run(f"show --config unroll=1 {MATMUL}").stdout
    assert "given config" in shown and "unroll=1" in shown and "# rows: " in shown
    assert "fmla" in run(f"show --target neon --assembly {MATMUL}").stdout


def test_info(run):
    assert all(part in run("info").stdout for part in (host.model(), "peak f32", "op/s"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tune matmul 2x3:4x5", "2x3:4x5"),
        ("tune missing.txt", "missing.txt"),
        ("tune zeropad 4x4", "none of the problems"),
        ("tune --strict model.txt", "--strict"),
        ("tune --trials -1 model.txt", "--trials"),
        ("tune --trails 5 model.txt", "--trials"),
        ("tune --time nan model.txt", "time"),
        ("tune --threads 0 model.txt", "threads"),
        ("tune --cores 3-1 model.txt", "3-1"),
        ("tune --rows 9 model.txt", "1:2048"),
        ("tune --db model.txt model.txt", "not a database"),
        ("tune --db no/such.db model.txt", "does not exist"),
        ("check --target z80 model.txt", "avx512"),
        ("query model.txt", "no such database"),
        ("bench --db missing.db model.txt", "no such database"),
        ("export model.txt", "--output"),
        ("show --config rows=99 model.txt", "rows=99"),
        ("show --config colour=1 model.txt", "colour"),
        ("db merge missing.db", "no such database"),
        ("db import model.txt", "db export"),
        ("db prune --stale", "no such database"),
        ("report", "no such database"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(run, workload, line, cause):
    assert cause in run(line, status=2).stderr
    assert [path.name for path in Path().iterdir()] == ["model.txt"]
    assert Path("model.txt").read_bytes() == WORKLOAD.encode()


@pytest.mark.parametrize("line", ["--help", "list matmul 2x2:2x2", "db list", f"query {MATMUL}"])
def test_light_commands_import_no_compiler(run, line):
    add_trials("tuning.db", MATMUL)
    command = [sys.executable, "-X", "importtime", "-m", "tilewright", *line.split()]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {row.rpartition("|")[2].strip() for row in report.splitlines()}
    assert "click" in imported and imported.isdisjoint({"tvm", "xgboost", "distributed"})


def test_a_survey_checks_tunes_and_writes_trials(run, monkeypatch):
    monkeypatch.setattr(survey, "_awkward", lambda: [ELTWISE])
    monkeypatch.setattr(survey, "_common", lambda _: [MATMUL])
    assert "1 passed, 0 failed" in run("survey --time 1 -o mine.jsonl").stdout
    run("db import mine.jsonl")
    assert [match["kind"] for match in run(f"query --json {MATMUL}")] == ["exact"]
