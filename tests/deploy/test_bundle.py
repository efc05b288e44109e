"""Exporting, and bundles as Python meets them."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright import deploy
from tilewright.deploy.database.records import Task, Trial
from tilewright.deploy.database.writing import Database
from tilewright.kernels.reference import REFERENCES
from tilewright.kernels.reference.bounds import Bounds
from tilewright.problems import read_workload
from tilewright.schedules.registry import spaces_for
from tilewright.targets import host

TINY = "matmul --dt=f32 6x8:8x8"
RNG = np.random.default_rng(0)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_any_spelling_finds_a_kernel_and_keeps_its_own_defaults(bundle):
    src, wei = RNG.integers(0, 255, (8, 8), np.uint8), RNG.integers(-128, 127, (8, 8), np.int8)
    kernel = deploy.load(bundle).kernel(
        "--matmul --attr-scales=src:common:4 --dt=u8:s8:f32 8x8:8x8"
    )
    for call in (lambda: kernel(src=src, wei=wei), lambda: kernel.bind(wei=wei)(src=src)):
        np.testing.assert_array_equal(call(), 4.0 * (src.astype(int) @ wei))


def test_a_kernel_without_weights_in_place(bundle):
    values = np.arange(-500, 500, dtype=np.float32)
    deploy.load(bundle).kernel("eltwise --alg=relu 1000")(src=values, dst=values)
    np.testing.assert_array_equal(values, np.maximum(np.arange(-500, 500), 0))


@pytest.mark.parametrize("tag", ["ab", "ba"])
def test_the_self_check_takes_grouped_four_bit_weights_and_reductions(tmp_path, tag):
    text = (
        f"matmul --dt=s8:u4:f32 --stag={tag} --attr-zero-points=wei:3:u4:32x1 "
        "--attr-precomputed-reductions=src:3:s32:1x32 70x64:64x10"
    )
    tw.export(text, tmp_path)
    src, wei = RNG.integers(-99, 99, (70, 64), np.int8), RNG.integers(0, 16, (64, 10), np.uint8)
    dst = deploy.load(tmp_path).kernel(text)(
        src=src,
        wei=wei,
        wei_zero_points=np.full((2, 10), 3, np.uint8),
        src_precomputed_reductions=src.reshape(70, 2, 32).sum(axis=2, dtype=np.int32),
    )
    np.testing.assert_array_equal(dst, src.astype(int) @ (wei.astype(int) - 3))


def test_an_in_place_problem_is_applied_once(tmp_path):
    text = "eltwise --alg=linear --alpha=2 --inplace=true 7x13"
    tw.export(text, tmp_path)
    for kernel in (deploy.load(tmp_path).kernel(text), tw.compile(text)):
        values = np.ones((7, 13), np.float32)
        assert (kernel(src=values, dst=values) == 2).all()


def test_several_outputs_come_as_a_named_tuple(tmp_path):
    text = "lnorm --dir=FWD_D --inplace=true 3x4"
    tw.export(text, tmp_path)
    src = np.arange(12, dtype=np.float32).reshape(3, 4)
    for kernel in (deploy.load(tmp_path).kernel(text), tw.compile(text)) * 2:
        outputs = kernel(src=src)
        assert outputs._fields == ("dst", "mean", "variance")
        np.testing.assert_array_equal(outputs.mean.ravel(), [1.5, 5.5, 9.5])


def test_pytorch_and_a_bundle_share_their_threads(bundle, run):
    pytest.importorskip("torch")
    code = f"""
import os, torch
from tilewright import deploy
torch.set_num_threads(2)
torch.ones(1 << 20).sum()
before = os.listdir("/proc/self/task")
layer = deploy.load({str(bundle)!r})
layer = layer.kernel(layer.problems[0])
dst = layer(src=torch.ones(100, 256), wei=torch.ones(256, 300), bia=torch.ones(300))
print(int(dst.min()), layer.config["threads"], os.listdir("/proc/self/task") == before)
"""
    assert run(sys.executable, "-c", code) == "257 2 True\n"


def test_a_range_serves_any_number_of_rows(bundle):
    wei = RNG.integers(-4, 5, (32, 32)).astype(np.float32)
    layer = deploy.load(bundle).kernel("matmul 5x32:32x32", threads=1).bind(wei=wei)
    for rows in (0, 1, 2, 3, 8, 9, 16, 100):
        src = np.resize(wei.T, (rows, 32))
        np.testing.assert_array_equal(layer(src=src), src @ wei)


def test_the_parts_of_a_range():
    def rows(text, first, last):
        return [problem.sample_point["rows"] for problem in tw.row_range(text, first, last)]

    assert rows(TINY, 1, 2048) == [1, 4, 16, 64, 256, 1024, 2048]
    assert rows("matmul --attr-post-ops=add:f32:7 3x6x8:1x8x8", 1, 10) == [1, 4, 10]
    with pytest.raises(tw.InputError, match="not a range"):
        tw.row_range(TINY, 9, 3)


def test_the_package_needs_only_numpy(bundle, run, tmp_path):
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / part.name).symlink_to(part)
    tw.export("matmul --dt=bf16 --wtag=ba 2x2:2x2", tmp_path / "half", name="half")
    code = """
import bundle, half, numpy as np
bundle.self_check()
two = np.full((2, 2), 0x4000, np.uint16)
print(hex(half.kernel("matmul --dt=bf16 2x2:2x2")(src=two, wei=two)[1, 1]), len(bundle.problems))
"""
    folders = f"{tmp_path}:{bundle}:{tmp_path / 'half'}"
    assert run(sys.executable, "-SBc", code, PYTHONPATH=folders, PATH="") == "0x4100 5\n"


def test_calls_leak_no_objects(bundle):
    one = np.ones((8, 8), np.float16)
    kernel = deploy.load(bundle).kernel("matmul --dt=f16 8x8:8x8")
    kernel(src=one, wei=one)
    blocks, references = sys.getallocatedblocks(), sys.getrefcount(one)
    for _ in range(20_000):
        kernel(src=one, wei=one)
    assert sys.getallocatedblocks() - blocks < 200 and sys.getrefcount(one) == references


def edit(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def widen(manifest):
    manifest["kernels"][0]["arguments"][0]["shape"][0] = 1


def cut(path):
    path.write_bytes(path.read_bytes()[:-1000])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: cut(folder / "libbundle.so"), "libbundle.so is damaged"),
        (lambda folder: (folder / "libbundle.so").unlink(), "libbundle.so: No such file"),
        (lambda folder: cut(folder / "manifest.json"), "not a bundle's manifest"),
        (lambda folder: (folder / "manifest.json").write_text("[]"), "not a bundle's manifest"),
        (lambda folder: edit(folder, widen), "manifest.json was edited"),
        (lambda folder: edit(folder, lambda m: m.pop("name")), "manifest.json was edited"),
        (lambda folder: edit(folder, lambda m: m.update(tilewright_bundle=3)), "format 3 is newer"),
        (shutil.rmtree, "manifest.json: No such file"),
    ],
)
def test_damage_is_an_error(bundle, tmp_path, damage, message):
    damage(folder := shutil.copytree(bundle, tmp_path / "copy"))
    with pytest.raises(tw.InputError, match=message):
        deploy.load(folder)


def test_a_manifest_saved_by_an_editor_still_loads(bundle, tmp_path):
    path = shutil.copytree(bundle, tmp_path / "copy") / "manifest.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert deploy.load(path.parent).problems == deploy.load(bundle).problems


def test_misses_become_a_workload(bundle, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_MISSES", str(tmp_path / "misses"))
    untuned = "eltwise --alg=relu 1000"
    deploy.load(bundle).kernel(untuned)
    with pytest.raises(tw.InputError, match=f"no kernel for {TINY}"):
        deploy.load(bundle).kernel(TINY)
    workload = read_workload([str(tmp_path / "misses")])
    assert list(workload.problems) == [tw.problem(untuned), tw.problem(TINY)]


def test_verbose_lines_from_c_read_back_as_a_workload(bundle, monkeypatch, capfd, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_VERBOSE", "1")
    deploy.load(bundle).kernel("eltwise --alg=relu 1000")(src=np.ones(1000, np.float32))
    (tmp_path / "log").write_text(capfd.readouterr().err)
    [problem] = read_workload([str(tmp_path / "log")]).problems
    assert problem == tw.problem("eltwise --alg=relu 1000")


def test_exports_are_reproducible_and_replace_only_their_own_files(run, tmp_path):
    first, second = tmp_path / "a", tmp_path / "deep" / "b c"
    tw.export("matmul 3x3:3x3", first)
    loaded, one = deploy.load(first), np.ones((3, 3), np.float32)
    (first / "notes").write_text("mine")
    tw.export(TINY, first)
    run(sys.executable, "-c", f"import tilewright as tw; tw.export({TINY!r}, {str(second)!r})")
    assert contents(first) == contents(second) | {Path("notes"): b"mine"}
    assert deploy.load(first).problems == (TINY,)
    assert loaded.kernel("matmul 3x3:3x3")(src=one, wei=one).min() == 3


def test_a_wrong_kernel_is_not_exported_and_the_old_bundle_stays(bundle, monkeypatch, tmp_path):
    folder, right = shutil.copytree(bundle, tmp_path / "copy"), REFERENCES["matmul"]

    def slightly_other(problem, inputs):
        return {"dst": Bounds.around(right(problem, inputs)["dst"].value * 1.01, 1e-5)}

    monkeypatch.setitem(REFERENCES, "matmul", slightly_other)
    with pytest.raises(tw.TilewrightError, match="is wrong at element 0 of dst"):
        tw.export(TINY, folder)
    assert contents(folder) == contents(bundle) and list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": 'x"; y'}, "cannot name a bundle"),
        ({"name": "math"}, "already uses that name"),
        ({"targets": ["avx2", "neon"]}, "one architecture"),
        ({"machines": "Pentium"}, "no records of machine 'Pentium'"),
        ({"db": "absent.db"}, "no such database"),
        ({"name": "thesis"}, "thesis is in the way"),
        ({"objective": "tepid"}, "not an objective"),
    ],
)
def test_a_bad_export_writes_nothing(tmp_path, options, message):
    (tmp_path / "thesis").write_text("mine")
    with pytest.raises(tw.InputError, match=message):
        tw.export(TINY, tmp_path, **options)
    assert contents(tmp_path) == {Path("thesis"): b"mine"}


def test_a_fleet_bundle_prefers_this_processors_winner(tmp_path):
    here, other = host.resolve(threads=1), 'A "quoted" \\ ??/ processor'
    space = spaces_for(tw.problem(TINY), here)[0]
    theirs, ours = space.neighbours(space.default())[:2]
    with Database(db := tmp_path / "fleet.db") as database:
        for config, machine in ((theirs, replace(here, model=other)), (ours, here)):
            trial = Trial(config, space.version, seconds=1e-6, speedup=1.0)
            database.add(Task(tw.problem(TINY).key, machine), [trial])

    exported = tw.export(TINY, tmp_path / "all", db=db, machines=[other, here.model])
    assert {each.machine.model for each in exported} == {other, here.model}
    kernel = deploy.load(tmp_path / "all").kernel(TINY, strict=True)
    assert (kernel.match, kernel.config) == ("exact", dict(ours))
    assert tw.compile(TINY, db=db, threads=1).config == kernel.config

    tw.export(TINY, tmp_path / "other", db=db, machines=other)
    kernel = deploy.load(tmp_path / "other").kernel(TINY)
    assert (kernel.match, kernel.config) == ("nearest", dict(theirs))
    with pytest.raises(tw.InputError, match="nearest, not exact"):
        deploy.load(tmp_path / "other").kernel(TINY, strict=True)
