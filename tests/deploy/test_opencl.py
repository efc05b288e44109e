"""Choosing an OpenCL device, and tuning, exporting and calling kernels on it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from support.kernels import machine_or_skip
from tilewright import deploy
from tilewright.problems.errors import TilewrightError
from tilewright.targets import affinity, host

RANGE, SMALL = "matmul --size=m=1:40@4 {m}x8:8x3", "eltwise --alg=relu 64"
RNG = np.random.default_rng(0)
SRC, WEI = (RNG.integers(-3, 4, shape).astype("f4") for shape in ((6, 8), (8, 3)))


@pytest.fixture(scope="module", autouse=True)
def machine():
    return machine_or_skip("opencl")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("opencl")
    tw.tune([SMALL], folder / "db", target="opencl", trials=1, cores=[min(affinity.cpus())])
    tw.export([RANGE, SMALL], folder / "bundle", db=folder / "db", targets="opencl")
    return folder


@pytest.fixture(scope="module")
def kernel(folder):
    return deploy.load(folder / "bundle").kernel(RANGE)


@pytest.fixture(scope="module")
def cl():
    pytest.importorskip("pyopencl.array")
    return sys.modules["pyopencl"]


def new_queue(cl, **how):
    return cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]), **how)


@pytest.fixture(scope="module")
def queue(cl):
    return new_queue(cl)


def test_a_device_is_chosen_by_index_or_name(machine, monkeypatch):
    assert host.resolve(f"opencl:{machine.ordinal}") == machine
    assert host.resolve(f"opencl:{machine.model[1:-1].upper()}") == machine
    monkeypatch.setenv("TILEWRIGHT_OPENCL_DEVICE", "99")
    for target in ("opencl", "opencl:no such card"):
        with pytest.raises(tw.InputError, match=r"no OpenCL device is .* 0 is "):
            host.resolve(target)


def test_a_record_belongs_to_its_device(folder, machine):
    match = deploy.query(folder / "db", SMALL, target="opencl")
    assert (match.kind, match.machine) == ("exact", machine) and match.seconds > 0
    assert deploy.query(folder / "db", SMALL, target="opencl", machine="other").kind != "exact"
    assert deploy.load(folder / "bundle").kernel(SMALL, strict=True).match == "exact"


def test_numpy_arrays_are_copied(kernel):
    np.testing.assert_array_equal(kernel(src=SRC, wei=WEI), SRC @ WEI)
    dst = np.empty((3, 6), "f4").T
    kernel.bind(wei=WEI)(src=SRC, dst=dst)
    np.testing.assert_array_equal(dst, SRC @ WEI)


def test_arrays_are_used_in_their_own_context(kernel, cl, queue):
    src, bound = cl.array.to_device(queue, SRC), kernel.bind(stream=queue, wei=WEI)
    np.testing.assert_array_equal(bound(src=src).get(), SRC @ WEI)
    flat = cl.array.to_device(queue, np.append(np.float32(9), SRC))
    np.testing.assert_array_equal(bound(src=flat[1:].reshape(6, 8)).get(), SRC @ WEI)
    bound(src=src, dst=(under := src.reshape(-1)[8:26].reshape(6, 3)))
    np.testing.assert_array_equal(under.get(), SRC @ WEI)


def test_buffers_take_a_queue(kernel, cl, queue):
    src, wei, dst = (cl.array.to_device(queue, x) for x in (SRC, WEI, np.zeros((6, 3), "f4")))
    buffers = {"src": src.data, "wei": wei.data, "dst": dst.data}
    kernel(**buffers, m=6, stream=queue)
    np.testing.assert_array_equal(dst.get(), SRC @ WEI)
    frozen = cl.Buffer(queue.context, cl.mem_flags.READ_ONLY, dst.nbytes)
    for wrong, message in (
        ({"stream": None}, "has no command queue"),
        ({"m": 7}, "src has 192 bytes"),
        ({"dst": frozen}, "dst is read-only"),
        ({"dst": None}, "pass dst"),
        ({"wei": wei.T}, "wei .* expected"),
        ({"stream": new_queue(cl)}, "another OpenCL context"),
        ({"stream": cl.CommandQueue(queue.context, properties=1)}, "out of order"),
    ):
        with pytest.raises(TilewrightError, match=message):
            kernel(**{**buffers, "m": 6, "stream": queue, **wrong})
    with pytest.raises(tw.InputError, match="bound in another OpenCL context"):
        kernel.bind(wei=WEI)(src=src)


def test_from_c(folder, run, tmp_path):
    bundle = folder / "bundle"
    flags = f"-I{bundle}", f"-L{bundle}", f"-Wl,-rpath,{bundle}", "-lbundle", "-l:libOpenCL.so.1"
    source = Path(__file__).with_name("opencl.c")
    run("cc", "-Wall", "-Werror", source, *flags, "-o", tmp_path / "program")
    run(tmp_path / "program")
    deploy.load(bundle).self_check()


def test_with_no_platform_the_message_says_what_to_install(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)
    monkeypatch.chdir(folder / "bundle")
    for arguments in (
        ("-m", "tilewright", "info", "--target", "opencl"),
        ("-Bc", "import bundle; bundle.self_check()"),
    ):
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
        assert done.returncode and "install your GPU's OpenCL driver" in done.stderr
