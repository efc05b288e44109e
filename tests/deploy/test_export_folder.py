"""What export does to the folder that it writes into, and what readers see meanwhile."""

import itertools
import json
import os
import shutil
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright import deploy
from tilewright.deploy.database.exchange import export_lines, import_file
from tilewright.deploy.database.records import Records
from tilewright.deploy.database.writing import Database
from tilewright.exporter.install import install
from tilewright.runtime.portable import manifest
from tilewright.targets import host

TEXT = tw.problem("eltwise --alg=relu 8").text

avx2 = pytest.mark.skipif(host.runnable_targets()[0].name != "avx2", reason="needs AVX2")


class Killed(BaseException):
    pass


def contents(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    tw.export(TEXT, folder := tmp_path_factory.mktemp("built"), name="layers")
    return folder


@pytest.fixture
def earlier(tmp_path):
    """A bundle, its database and its log in format 1, as the first release wrote them."""
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path / "earlier", filter="data")
    return tmp_path / "earlier"


@avx2
def test_an_earlier_releases_bundle_loads_whole(earlier):
    bundle = deploy.load(earlier / "layers")
    bundle.self_check()
    linear, norm, scaled = map(bundle.kernel, bundle.problems)
    src, wei = np.arange(48, dtype="f4").reshape(6, 8), np.arange(64, dtype="f4").reshape(8, 8)
    np.testing.assert_array_equal(linear.bind(wei=wei, bia=wei[0])(src=src), src @ wei + wei[0])
    dst = scaled(src=src[:4].astype("u1"), wei=wei.astype("i1"))
    np.testing.assert_array_equal(dst, src[:4] @ wei / 2)
    rows = src[:3, :4]
    expected = (rows - rows.mean(1, keepdims=True)) / np.sqrt(1.25 + 1 / 16)
    for kernel in (norm, bundle.kernel("lnorm --dir=FWD_D 3x4")):
        np.testing.assert_allclose(kernel(src=rows).dst, expected, rtol=1e-5)


@pytest.mark.filterwarnings("error")
def test_an_earlier_releases_database_and_log_open_whole(earlier):
    lines = (earlier / "log.jsonl").read_text().splitlines()
    with Database(earlier / "copy.db") as copy, Records(earlier / "tuning.db") as original:
        assert import_file(copy, earlier / "log.jsonl") == len(lines) > 2
        assert list(export_lines(copy)) == list(export_lines(original)) == lines
    for record in map(json.loads, lines):
        where = {name: record[name] for name in ("machine", "target", "threads")}
        match = deploy.query(earlier / "tuning.db", record["problem"], **where)
        assert match.source == record["problem"]


def test_the_folder_and_the_users_files_stay(built, earlier, monkeypatch):
    folder, mine = earlier / "layers", {Path("notes"): b"a", Path("layers/serve.py"): b"b"}
    for file, text in mine.items():
        (folder / file).write_bytes(text)
    folder.chmod(0o710)
    (library := folder / "liblayers.so").chmod(0o540)
    if os.getuid() == 0:
        os.chown(library, 123, 456)
    before = [path.stat() for path in (folder, library)]
    monkeypatch.chdir(folder)
    tw.export(TEXT, ".", name="layers")
    assert contents(folder) == contents(built) | mine
    assert os.path.samestat(before[0], folder.stat())
    for old, new in zip(before, (folder.stat(), library.stat()), strict=True):
        assert (old.st_mode, old.st_uid, old.st_gid) == (new.st_mode, new.st_uid, new.st_gid)


def test_a_linked_folder_that_has_other_files(built, tmp_path):
    (tmp_path / "disk/lost+found").mkdir(parents=True)
    (tmp_path / "link").symlink_to("disk")
    install(built, tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert contents(tmp_path / "disk") == contents(built) | {Path("lost+found"): False}


@pytest.mark.parametrize("file", ["manifest.json", "layers.h", "layers", "layers/__init__.py"])
def test_a_users_file_of_one_of_our_names_is_never_overwritten(built, tmp_path, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(tw.InputError, match=f"{file} is (in the way|not a bundle's)"):
        install(built, tmp_path)
    assert contents(tmp_path) == before


def test_a_second_name_is_refused(built):
    before = contents(built)
    with pytest.raises(tw.InputError, match="holds the bundle 'layers'"):
        tw.export(TEXT, built, name="other")
    assert contents(built) == before


@avx2
def test_an_export_killed_at_any_step_leaves_a_whole_bundle(built, earlier, monkeypatch, run):
    def unless_killed(function):
        def call(*arguments, **options):
            if next(steps) >= last:
                raise Killed
            return function(*arguments, **options)

        return call

    either = [manifest.read(str(each)) for each in (earlier / "layers", built)]
    monkeypatch.setattr(os, "fsync", lambda _: None)
    seen, halfway = set(), []
    for last in itertools.count(step=3):
        folder, steps = shutil.copytree(earlier / "layers", earlier / str(last)), itertools.count()
        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink", "rmdir"):
                patch.setattr(os, name, unless_killed(getattr(os, name)))
            try:
                install(built, folder)
                break
            except Killed:
                pass
        seen.add(which := either.index(manifest.read(str(folder))))
        if which and not halfway:
            halfway.append(shutil.copytree(folder, earlier / "halfway"))
        install(built, folder)
        assert contents(folder) == contents(built)
    assert seen == {0, 1}
    code = "import layers; layers.self_check(); print(*layers.problems)"
    assert run(sys.executable, "-Bc", code, PYTHONPATH=halfway[0]) == f"{TEXT}\n"


def test_racing_exports_never_show_a_mix(built, earlier):
    sources = built, shutil.copytree(built, earlier / "other")
    library, path = sources[1] / "liblayers.so", sources[1] / "manifest.json"
    old = json.loads((earlier / "layers/manifest.json").read_text())
    shutil.copy(earlier / "layers/liblayers.so", library)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"library": old["library"]}))
    either = [manifest.read(str(source)) for source in sources]
    install(built, folder := earlier / "served")
    with ThreadPoolExecutor(2) as pool:
        exports = [pool.submit(install, source, folder) for source in sources * 5]
        while not all(export.done() for export in exports):
            assert manifest.read(str(folder)) in either
    assert [export.exception() for export in exports] == [None] * 10
    assert contents(folder) in map(contents, sources)
