"""Bundles that hold a whole model with its weights."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from support.kernels import machine_or_skip
from tilewright import deploy
from tilewright.exporter import weights as weights_file
from tilewright.problems.model import Model
from tilewright.problems.network import Network, Step
from tilewright.problems.places import At
from tilewright.problems.ports import Port
from tilewright.targets import host

IDS = 'ids "??/ %s\n\xe9'
RNG = np.random.default_rng(0)
WEIGHTS = {
    name: RNG.integers(-3, 4, shape).astype("f4")
    for name, shape in {"table": (50, 64), "left": (64, 256), "right": (64, 256)}.items()
}


def lookup():
    """An embedding, and a product with two matrices that are joined as a constant."""
    g, shape = tw.Graph("lookup"), (tw.Size("batch", 1, 2), tw.Size("length", 1, 8))
    table, left, right = (g.constant(name, each.shape) for name, each in WEIGHTS.items())
    x = g.embedding(table, g.input("ids", shape, "s64"))
    x = g.where(g.input("keep", (*shape, 1), "u8"), x, 0)
    network = g.partition(y=g.matmul(x, g.concat([left, right], 1)))
    inputs = {IDS: Port("ids", shape, "int64", (0, 49)), "keep": Port("keep", (*shape, 1), "bool")}
    return Model(network, WEIGHTS, inputs, {"out/0": Port("y", (*shape, 512), "float32")})


def counter():
    """Its state adds up its inputs, and its output is that sum."""
    add, copy = tw.problem("binary --alg=add --attr-post-ops=sum 8:8"), tw.problem("reorder 8")
    places = (("src0", At("x")), ("src1", At("x")), ("dst", At("total")))
    steps = Step(add, places, False), Step(copy, (("src", At("total")), ("dst", At("y"))), False)
    x, total, y = ((name, copy.inputs["src"]) for name in ("x", "total", "y"))
    network = Network("counter", (x, total), (total, y), (), steps, 0, 0)
    ports = ({name: Port(name, (8,), "float32")} for name in "xy")
    return Model(network, {}, *ports, ("total",))


def assert_right(model, batch=2, length=5):
    ids, keep = RNG.integers(50, size=(batch, length)), RNG.random((batch, length, 1)) < 0.8
    joined = np.concatenate([WEIGHTS["left"], WEIGHTS["right"]], 1)
    found = model(**{IDS: ids}, keep=keep)
    np.testing.assert_array_equal(found["out/0"], (WEIGHTS["table"][ids] * keep) @ joined)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tw.export(lookup(), folder := tmp_path_factory.mktemp("model"), name="model")
    return folder


def from_c(folder, run, program):
    flags = f"-I{folder}", f"-L{folder}", f"-Wl,-rpath,{folder}", "-lmodel", "-pthread"
    run("cc", "-Wall", "-Werror", Path(__file__).with_name("model.c"), *flags, "-o", program)
    run(program, folder)


def test_from_c(folder, run, tmp_path):
    from_c(folder, run, tmp_path / "program")


def test_from_python(folder):
    model = deploy.load(folder).model(threads=2)
    assert (model.inputs, model.outputs) == (lookup().inputs, lookup().outputs)
    for sizes in ((1, 1), (2, 8), (2, 5)):
        assert_right(model, *sizes)
    ids, keep = np.ones((1, 2), int), np.ones((1, 2, 1), bool)
    for given, message in (
        ({IDS: ids}, "missing 'keep'"),
        ({IDS: ids, "keep": keep, "mask": keep}, "unknown input 'mask'"),
        ({IDS: ids.astype("i4"), "keep": keep}, "type int32; expected int64"),
        ({IDS: -ids, "keep": keep}, "holds -1 at element 0"),
        ({IDS: ids, "keep": keep[:, :1]}, "keep has shape .1, 1, 1."),
    ):
        with pytest.raises(tw.InputError, match=message):
            model(**given)


def test_from_its_own_package(folder, run):
    code = f"""
import model, numpy as np, sys
model.self_check()
found = model.model()(**{{{IDS!r}: np.ones((1, 2), int)}}, keep=np.ones((1, 2, 1), bool))
print(found["out/0"].shape, "tilewright" in sys.modules)
"""
    assert run(sys.executable, "-Bc", code, PYTHONPATH=folder, PATH="") == "(1, 2, 512) False\n"


def test_each_target_has_its_own_packing_and_shares_the_rest(monkeypatch, tmp_path):
    lowest = host.runnable_targets()[0].name
    tw.export(lookup(), tmp_path, targets=[lowest, "host"])
    table, packed = WEIGHTS["table"].nbytes, 2 * WEIGHTS["left"].nbytes
    assert (tmp_path / "bundle.weights").stat().st_size < 1.05 * (table + 2 * packed)
    monkeypatch.setenv("TILEWRIGHT_MAX_TARGET", lowest)
    bundle = deploy.load(tmp_path)
    assert bundle.kernel(lookup().network).target == lowest
    assert_right(bundle.model())


def test_each_weight_is_stored_once(folder):
    size = sum(each.nbytes for each in WEIGHTS.values())
    assert size < (folder / "model.weights").stat().st_size < 1.2 * size


def changed(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-5000], "bytes, and should have"),
        (lambda data: b"", "has 0 bytes"),
        (lambda data: changed(data, 17), "other weights"),
        (lambda data: data[:5000].ljust(len(data), b"\0"), "the end of .* is damaged"),
        (lambda data: changed(data, 9000), "its checksum is wrong"),
    ],
)
def test_damaged_weights_are_an_error(folder, tmp_path, damage, message):
    path = shutil.copytree(folder, tmp_path / "copy") / "model.weights"
    path.write_bytes(damage(path.read_bytes()))
    bundle = deploy.load(path.parent)
    with pytest.raises(tw.InputError, match=message):
        bundle.self_check() if "checksum" in message else bundle.model()


def test_a_target_that_cannot_pack_at_export_packs_at_load(folder, monkeypatch, tmp_path):
    def refuse(target):
        raise tw.UnsupportedError(target)

    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    before = deploy.load(tmp_path).model()
    monkeypatch.setattr(weights_file, "require", refuse)
    with pytest.warns(match="pack the weights as it opens"):
        tw.export(lookup(), tmp_path, name="model")
    for model in (before, deploy.load(tmp_path).model()):
        assert_right(model)


def test_a_model_whose_weights_are_packed_wrongly_is_not_exported(monkeypatch, tmp_path):
    right = weights_file.Executable.packed
    monkeypatch.setattr(weights_file.Executable, "packed", lambda *each: right(*each) // 2)
    with pytest.raises(tw.TilewrightError, match="graph lookup is wrong at element"):
        tw.export(lookup(), tmp_path)


def assert_keeps_state(folder, **options):
    tw.export(counter(), folder, **options)
    first, one = deploy.load(folder).model(), np.ones(8, "f4")
    second = first.context()
    assert [each(x=one)["y"][7] for each in (first, first, second, first)] == [2, 4, 2, 6]
    first.reset()
    assert [each(x=one)["y"][0] for each in (first, second)] == [2, 4]


def test_state_belongs_to_a_context(tmp_path):
    assert_keeps_state(tmp_path)


def test_a_bundle_holds_one_model_and_spares_other_files(tmp_path):
    with pytest.raises(tw.InputError, match="one model"):
        tw.export([lookup(), counter()], tmp_path)
    (tmp_path / "bundle.weights").write_text("mine")
    with pytest.raises(tw.InputError, match="is in the way"):
        tw.export(counter(), tmp_path)


@pytest.mark.gpu
def test_on_a_gpu(run, tmp_path):
    machine_or_skip("cuda")
    tw.export(lookup(), tmp_path / "lookup", name="model", targets="cuda")
    from_c(tmp_path / "lookup", run, tmp_path / "program")
    assert_right(deploy.load(tmp_path / "lookup").model())
    assert_keeps_state(tmp_path / "counter", targets="cuda")


def test_on_opencl(tmp_path):
    machine_or_skip("opencl")
    assert_keeps_state(tmp_path / "counter", targets="opencl")
