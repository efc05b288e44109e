"""Bundles as C and C++ programs meet them, on this processor and on emulated others."""

import platform
import re
import shutil
import sys
from pathlib import Path

import pytest

import tilewright as tw
from support.qemu import QEMU
from tilewright.targets import host

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"
STRICT = ("-O1", "-Wall", "-Wextra", "-Werror", "-pthread")
HASWELL = ("qemu-x86_64", "-cpu", "Haswell")

x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")


def needs(*tools):
    missing = [tool for tool in tools if not shutil.which(tool)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


@pytest.fixture(scope="module")
def programs(bundle, run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    linked = f"-L{bundle}", "-lbundle", f"-Wl,-rpath,{bundle}"
    run("cc", *STRICT, f"-I{bundle}", HERE / "interface.c", *linked, "-o", folder / "interface")
    run("cc", *STRICT, f"-I{bundle}", HERE / "dlopen.c", "-ldl", "-o", folder / "dlopen")
    return folder


@pytest.mark.parametrize(
    "scenario", re.findall(r"(?<!define )SCENARIO\((\w+)\)", (HERE / "interface.c").read_text())
)
def test_scenario(programs, run, scenario):
    run(programs / "interface", scenario)


def test_the_library_is_self_contained_and_exports_only_its_interface(bundle, run):
    needed = re.findall(r"NEEDED.*\[lib(\w+)|NEEDED", run("readelf", "-d", bundle / "libbundle.so"))
    assert set(needed) <= {"c", "m", "gomp", "dl", "pthread"}
    symbols = run("nm", "-D", "--defined-only", "-j", bundle / "libbundle.so").split()
    assert set(symbols) == set(re.findall(r"\b(bundle_\w+)\(", (bundle / "bundle.h").read_text()))


def test_the_highest_target_runs_unless_it_is_capped(bundle, programs, run):
    command = programs / "dlopen", bundle / "libbundle.so"
    lowest = host.runnable_targets()[0]
    assert run(*command) == f"0 {host.best_target()}"
    assert run(*command, TILEWRIGHT_MAX_TARGET=lowest) == f"0 {lowest}"
    assert re.match("3 .*sse, which is not a target", run(*command, TILEWRIGHT_MAX_TARGET="sse"))


@x86
def test_without_amx_or_its_permission_a_lower_target_runs(programs, run, tmp_path):
    tw.export("matmul --dt=bf16 32x64:64x32", tmp_path, targets=["amx", "avx2"])
    assert run(programs / "dlopen", tmp_path / "libbundle.so", "deny") == "0 avx2"


@x86
@needs("qemu-x86_64")
def test_on_an_older_processor(bundle, programs, run, tmp_path):
    run(*HASWELL, programs / "interface", "threads")
    tw.export("matmul 8x8:8x8", tmp_path / "new", targets="avx512")
    tw.export("matmul --dt=f16 8x8:8x8", tmp_path / "both", targets=["avx512", "avx2"])
    assert run(*HASWELL, programs / "dlopen", tmp_path / "both/libbundle.so") == "0 avx2"
    refusal = run(*HASWELL, programs / "dlopen", tmp_path / "new/libbundle.so")
    assert re.match("3 .*needs avx512.*runs avx2", refusal)


@x86
@needs("qemu-aarch64", "aarch64-linux-gnu-gcc")
def test_cross_export_to_aarch64(run, tmp_path):
    folder, program = tmp_path / "bundle", tmp_path / "layer"
    layer = "matmul --bia-dt=f32 --attr-post-ops=relu 100x256:256x300"
    tw.export([layer, "matmul --dt=f16 9x7:7x5"], folder, targets="neon", threads=2)
    compiler, qemu = ("aarch64-linux-gnu-gcc", *STRICT, f"-I{folder}"), ("qemu-aarch64", "-L")
    run(*compiler, EXAMPLES / "c/layer.c", folder / "libbundle.a", "-fopenmp", "-lm", "-o", program)
    assert run(*qemu, "/usr/aarch64-linux-gnu", program).startswith("0 wrong on neon")
    run(*compiler, HERE / "dlopen.c", "-o", program)
    assert run(*qemu, "/usr/aarch64-linux-gnu", program, folder / "libbundle.so") == "0 neon"
    with pytest.raises(tw.UnsupportedError, match="is for aarch64"):
        tw.deploy.load(folder)


@x86
@needs("qemu-aarch64", "aarch64-linux-gnu-gcc")
def test_an_arm_bundle_takes_the_best_target_of_each_core(run, tmp_path):
    folder, program = tmp_path / "bundle", tmp_path / "program"
    targets = ["neon", "neon_dotprod", "neon_i8mm", "neon_bf16"]
    tw.export("matmul --dt=u8:s8:s32 9x21:21x7", folder, targets=targets, threads=1)
    run("aarch64-linux-gnu-gcc", f"-I{folder}", HERE / "dlopen.c", "-o", program)
    for core, limit, target in (
        ("cortex-a72", "", "neon"),
        ("neoverse-n1", "", "neon_dotprod"),
        ("a64fx", "", "neon"),
        ("max", "neon_i8mm", "neon_i8mm"),
        ("max", "", "neon_bf16"),
    ):
        qemu = *QEMU, "-cpu", core, "-E", f"TILEWRIGHT_MAX_TARGET={limit}"
        assert run(*qemu, program, folder / "libbundle.so") == f"0 {target}"


def test_two_bundles_link_into_one_program(bundle, run, tmp_path):
    tw.export("matmul 3x3:3x3", tmp_path / "other", name="tw")
    (tmp_path / "main.c").write_text(
        '#include "bundle.h"\n#include "tw.h"\n'
        "int main(void) { return tw_self_check() || bundle_self_check() || tw_count() != 1; }"
    )
    libraries = bundle / "libbundle.a", tmp_path / "other/libtw.a", "-fopenmp", "-lm"
    includes = f"-I{bundle}", f"-I{tmp_path}/other"
    run("cc", *STRICT, *includes, tmp_path / "main.c", *libraries, "-o", tmp_path / "main")
    run(tmp_path / "main")


@needs("pkg-config")
def test_the_c_example(bundle, run, tmp_path):
    flags = run("pkg-config", "--cflags", "--libs", "bundle", PKG_CONFIG_PATH=bundle).split()
    run("cc", *STRICT, EXAMPLES / "c/layer.c", *flags, "-o", tmp_path / "layer")
    assert run(tmp_path / "layer", LD_LIBRARY_PATH=bundle).startswith("0 wrong")


@needs("cmake", "c++")
def test_the_cpp_example(bundle, run, tmp_path):
    run("cmake", "-S", EXAMPLES / "cpp", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={bundle}")
    run("cmake", "--build", tmp_path)
    assert run(tmp_path / "server") == "0 wrong of 8 requests\n"


def test_the_python_examples(run, tmp_path):
    assert "exact" in run(sys.executable, EXAMPLES / "layer.py", tmp_path, "2")
    served = run(sys.executable, EXAMPLES / "serve.py", PYTHONPATH=tmp_path / "bundle")
    assert served == f"right on {host.best_target()} (exact)\n"
