"""Bundles of problems and graphs with ranges."""

import json
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from support.kernels import machine_or_skip
from tilewright import deploy
from tilewright.deploy.ranges import range_space
from tilewright.exporter.plan import Exported, Variant
from tilewright.exporter.probes import probed_points
from tilewright.problems import ranges, read_workload
from tilewright.schedules.registry import default_config
from tilewright.targets import host

EXP = "eltwise --alg=exp --size=b=1:4+n=0:40 {b}x{n}x{n+1}"
HERE = Path(__file__).parent
avx2 = pytest.mark.skipif(
    "avx2" not in [target.name for target in host.runnable_targets()], reason="needs AVX2"
)


def block():
    g = tw.Graph("block")
    x = g.input("x", (tw.Size("m", 1, 64), 16))
    hidden = g.eltwise("relu", g.matmul(x, g.constant("up", (16, 32))))
    return g.partition(y=g.matmul(hidden, g.constant("down", (32, 16))))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tw.export([EXP, block()], folder := tmp_path_factory.mktemp("ranges"))
    return folder


def test_from_c(folder, run, tmp_path):
    flags = f"-I{folder}", f"-L{folder}", f"-Wl,-rpath,{folder}", "-lbundle", "-lm"
    run("cc", "-Wall", "-Werror", HERE / "ranges.c", *flags, "-o", tmp_path / "ranges")
    run(tmp_path / "ranges")


def test_from_its_own_package(folder, run):
    code = """
import bundle, numpy as np, sys
layer = bundle.kernel("graph block").bind(up=np.ones((16, 32), "f4"), down=np.ones((32, 16), "f4"))
print([int(layer(x=np.ones((m, 16), "f4")).sum()) for m in (1, 64)], "tilewright" in sys.modules)
try:
    layer(x=np.ones((65, 16), "f4"))
except bundle.InputError as error:
    print(error)
"""
    sums, error = run(sys.executable, "-Bc", code, PYTHONPATH=folder).splitlines()
    assert sums == "[8192, 524288] False" and "m 65, outside its range, 1 to 64" in error
    assert json.loads((folder / "manifest.json").read_text())["tilewright_bundle"] == 2


def test_a_log_has_the_sizes_of_each_call(folder, monkeypatch, capfd, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_VERBOSE", "1")
    bundle, weights = deploy.load(folder), {"up": np.ones((16, 32), "f4")}
    for kernel in (bundle.kernel("eltwise --alg=exp 1x1x2"), tw.compile(EXP)):
        kernel(src=np.ones((2, 7, 8), "f4"))
    bundle.kernel("graph block")(x=np.ones((5, 16), "f4"), down=weights["up"].T, **weights)
    (tmp_path / "log").write_text(capfd.readouterr().err)
    workload = read_workload([str(tmp_path / "log")])
    assert workload.problems == [tw.problem(EXP), *block().kernels]
    calls = [(part.sample_point, count) for part, count in workload.calls.items()]
    assert calls == [({"b": 2, "n": 7}, 2), ({"m": 5}, 1), ({"m": 5}, 1)]


def test_the_self_check_reaches_every_part():
    graph, here = block(), host.resolve()
    points = probed_points(graph, [Variant(Exported(graph, here, default_config(graph, here)))])
    assert {"m": 1} in points and len(points) > 1
    for each in graph.kernels:
        parts = [part for part, _ in range_space(each, here).parted(default_config(each, here))]
        assert {ranges.serving(each, parts, at) for at in points} == set(range(len(parts)))


@avx2
def test_an_earlier_releases_range_of_rows_runs_and_its_records_answer(tmp_path):
    with tarfile.open(HERE / "format-1-rows.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    parts, db = tw.row_range("matmul 1x16:16x16", 1, 4), tmp_path / "tuning.db"
    src, wei = np.arange(112, dtype="f4").reshape(7, 16), np.eye(16, dtype="f4")
    exported = tw.export(parts, tmp_path / "new", db=db, targets="avx2")
    assert [(each.problem, each.match) for each in exported] == [(p, "exact") for p in parts]
    for bundle in (deploy.load(tmp_path / "rows"), deploy.load(tmp_path / "new")):
        bundle.self_check()
        for problem in (*parts, "matmul 9x16:16x16"):
            np.testing.assert_array_equal(bundle.kernel(problem).bind(wei=wei)(src=src), src)
    where = {"machine": exported[0].machine}
    assert [deploy.query(db, part, **where).kind for part in parts] == ["exact"] * 2
    assert deploy.query(db, "matmul 3x16:16x16", **where).at == {"rows": 4}


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    machine_or_skip("cuda")
    tw.export([EXP, block()], tmp_path, targets="cuda")
    (bundle := deploy.load(tmp_path)).self_check()
    assert (bundle.kernel("eltwise --alg=exp 2x3x4")(src=np.zeros((3, 7, 8), "f4")) == 1).all()
    layer = bundle.kernel(block()).bind(up=np.ones((16, 32), "f4"), down=np.ones((32, 16), "f4"))
    assert (layer(x=np.ones((37, 16), "f4")) == 512).all()
