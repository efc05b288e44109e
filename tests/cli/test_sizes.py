"""Ranges on the command line."""

from pathlib import Path

from tilewright.tuner import tune

RANGE = "--size n=1:40 eltwise --alg=relu {n}x8"


def test_a_size_fills_in_texts_and_files(run):
    Path("model.txt").write_text("softmax {n}x8")
    assert (
        run("list --size n=1:40 model.txt").stdout == run("list softmax --size=n=1:40 {n}x8").stdout
    )
    assert "no problem has a size called m" in run("list --size m=1:9 softmax 4x8", 2).stderr
    assert "such as batch=1:16" in run("list --size 1:9 softmax 4x8", 2).stderr
    assert "a model's file" in run("list --quantize int8 softmax 4x8", 2).stderr
    assert "mb{mb}" in run("list --size mb=1:9 ip mb2ic8oc8").stdout


def test_a_logs_matmuls_weigh_a_range_of_rows(run, monkeypatch):
    Path("log").write_text("matmul 7x8:8x8\n" * 3 + "matmul 30x8:8x8\nmatmul 99x8:8x8")
    asked = []
    monkeypatch.setattr(tune, "tune", lambda weights, *_, **__: asked.append(weights) or [])
    for option in ("--size rows=1:64", "--rows 1:64"):
        run(f"tune {option} log", status=1)
    sized = {p.text.split()[1]: w for p, w in asked[0].items()}
    assert sized == {
        "--dt=f32": 1,
        "--size=rows=1:64": 5,
        "--size=rows=1:64@7": 3,
        "--size=rows=1:64@30": 1,
    }
    assert {p.sample_point["rows"]: w for p, w in asked[1].items()} == {1: 1, 4: 4, 16: 2, 64: 2}


def test_check_bench_show_and_list_take_a_range(run):
    assert run(f"check --json {RANGE}")[0]["status"] == "passed"
    [timed] = run("bench --json --size n=1:40@13 eltwise --alg=relu {n}x8")
    assert "n=1:40@13" in timed["problem"] and timed["seconds"] > 0
    assert "--size=n=1:40@" in run(f"show --knobs {RANGE}").stdout
    assert run("list --json --size m=4:4 matmul {m}x8:8x8")[0]["operations"] == 512
