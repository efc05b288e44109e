"""What a bundle asks of its host: glibc 2.28, and for CUDA, no reading of device memory."""

import re
import shutil
import sys
from pathlib import Path

import pytest

import tilewright as tw
from support.kernels import machine_or_skip
from tilewright.dsl.cuda import nvcc
from tilewright.targets.cuda import driver

# Pack on the device, then verify there, on the host, and after damage; then the self-check.
VERIFY = """
import ctypes as C, json, sys
cuda, bundle = C.CDLL("libcuda.so.1"), C.CDLL(sys.argv[1] + "/libbundle.so")
manifest = json.load(open(sys.argv[1] + "/manifest.json"))
size = C.c_size_t(manifest["kernels"][0]["variants"][0]["packed_bytes"])
context, wei, packed, saved = C.c_void_p(), C.c_void_p(), C.c_void_p(), (C.c_char * size.value)()
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(C.byref(context), 0), cuda.cuCtxSetCurrent(context)
cuda.cuMemAlloc_v2(C.byref(wei), size), cuda.cuMemAlloc_v2(C.byref(packed), size)
bundle.bundle_at.restype = C.c_void_p
kernel = C.c_void_p(bundle.bundle_at(0))
print(bundle.bundle_pack(kernel, (C.c_void_p * 3)(None, wei, None), packed, None))
print(bundle.bundle_verify(kernel, packed, size))
cuda.cuMemcpy(saved, packed, size)
print(bundle.bundle_verify(kernel, saved, size))
cuda.cuMemcpy(packed, bytes(size.value), size)
print(bundle.bundle_verify(kernel, packed, size), bundle.bundle_self_check())
"""


@pytest.fixture(scope="module")
def cuda(tmp_path_factory):
    if nvcc.find() is None:
        pytest.skip("needs nvcc")
    text = "matmul --dt=bf16:s4:bf16 --attr-fpmath=bf16:true 16x256:256x256"
    tw.export(text, folder := tmp_path_factory.mktemp("cuda"), targets="cuda")
    return folder


@pytest.fixture
def neon(tmp_path):
    if not shutil.which("aarch64-linux-gnu-gcc"):
        pytest.skip("needs aarch64-linux-gnu-gcc")
    tw.export("eltwise --alg=exp 8", tmp_path, targets="neon")
    return tmp_path


@pytest.mark.parametrize("kind", ["bundle", "neon", "cuda"])
def test_a_bundle_needs_only_what_glibc_2_28_has(kind, request, run):
    folder = request.getfixturevalue(kind)
    libraries = {}
    for part in run("readelf", "-VW", folder / "libbundle.so").split("File: ")[1:]:
        libraries |= dict.fromkeys(re.findall(r"Flags: \w+ +Version: (\d+)", part), part.split()[0])
    symbols = run("readelf", "-W", "--dyn-syms", folder / "libbundle.so")
    wanted = re.findall(r"UND (\w+)@GLIBC_2\.(\d+)\S* \((\d+)\)", symbols)
    assert 17 <= max(int(minor) for _, minor, _ in wanted) <= 28
    for name, _, number in wanted:
        if name.startswith(("dl", "pthread_")) and "mutex" not in name:
            assert libraries[number].startswith(f"lib{'dl' if name[0] == 'd' else 'pthread'}.so")
    static = re.findall(r"UND (\S+)", run("readelf", "-sW", folder / "libbundle.a"))
    assert "dlsym" in static and not [name for name in static if re.search("@|__isoc23", name)]


def test_cuda_weights_are_verified_through_the_driver(cuda, run, tmp_path):
    source = Path(__file__).with_name("fake_driver.c").read_text()
    names = set(re.findall(rb"\0(cu[A-Z]\w+)", (cuda / "libbundle.so").read_bytes()))
    for name in map(bytes.decode, names | {b"cuCtxSetCurrent"}):
        source += f"int {name}() {{ return 0; }}\n" * (f" {name}(" not in source)
    (tmp_path / "driver.c").write_text(source)
    run("cc", "-shared", "-fPIC", tmp_path / "driver.c", "-o", tmp_path / "libcuda.so.1")
    statuses = run(sys.executable, "-c", VERIFY, cuda, LD_LIBRARY_PATH=tmp_path)
    assert statuses.split() == ["0", "0", "0", "5", "7"]  # Wrong layout; wrong result.


@pytest.mark.gpu
def test_cuda_weights_are_verified_on_a_gpu(cuda, run):
    machine_or_skip("cuda")
    assert run(sys.executable, "-c", VERIFY, cuda).split() == ["0", "0", "0", "5", "0"]


@pytest.mark.skipif(driver.refusal() is None, reason="needs a host without a GPU")
def test_without_a_gpu_the_self_check_fails(cuda):
    with pytest.raises(tw.TilewrightError, match="no usable GPU"):
        tw.deploy.load(cuda).self_check()
