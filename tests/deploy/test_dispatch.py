"""Which variant of a fleet bundle the C code picks, on processors that CPUID is mocked to be."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest

import tilewright as tw
from support.kernels import machine_or_skip
from tilewright.exporter import plan
from tilewright.problems.errors import UnsupportedError

# From Intel's manual, in the order of mock_cpuid.h.
AVX2 = 1 << 5 | 1 << 8
AVX512 = AVX2 | 1 << 16 | 1 << 17 | 1 << 30 | 1 << 31
AVX512_VNNI, AVX_VNNI, AVX512_BF16 = 1 << 11, 1 << 4, 1 << 5
HOSTS = {
    "Haswell": (AVX2, 0, 0, 0x7),
    "Skylake": (AVX512, 0, 0, 0xE7),
    "Ice Lake": (AVX512, AVX512_VNNI, 0, 0xE7),
    "Alder Lake": (AVX2, 0, AVX_VNNI, 0x7),
    "Zen 5": (AVX512, AVX512_VNNI, AVX_VNNI | AVX512_BF16, 0xE7),
    "Zen 5, ZMM not saved": (AVX512, AVX512_VNNI, AVX_VNNI | AVX512_BF16, 0x7),
    "Zen 5, YMM not saved": (AVX512, AVX512_VNNI, AVX_VNNI | AVX512_BF16, 0x3),
}
TEXT = "matmul --dt=u8:s8:s32 4x8:8x8"
# It runs no kernel, since the processor under the mock may lack the instructions.
CHOICE = """
import ctypes as C, sys
bundle, kernel = C.CDLL(sys.argv[1]), C.c_void_p()
bundle.bundle_message.restype, bundle.bundle_describe.restype = C.c_char_p, C.POINTER(C.c_char_p)
failed = bundle.bundle_find(sys.argv[2].encode(), 0, C.byref(kernel))
print((bundle.bundle_message() if failed else bundle.bundle_describe(kernel, 0)[1]).decode())
"""


@pytest.fixture(scope="module")
def choice(run, tmp_path_factory):
    machine_or_skip("avx2")
    folder = tmp_path_factory.mktemp("mock")
    shutil.copy(Path(__file__).with_name("mock_cpuid.h"), folder / "cpuid.h")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", shlex.join(["cc", f"-I{folder}"]))
        tw.export(TEXT, folder / "fleet", targets=["avx2_vnni", "avx512_vnni", "avx2"])
        tw.export(TEXT, folder / "vex", targets="avx2_vnni")

    def chosen(bundle, host, cap=""):
        command = sys.executable, "-Sc", CHOICE, folder / bundle / "libbundle.so", TEXT
        words = " ".join(map(str, HOSTS[host]))
        return run(*command, MOCK=words, TILEWRIGHT_MAX_TARGET=cap).strip()

    return chosen


@pytest.mark.parametrize(
    ("host", "cap", "target"),
    [
        ("Haswell", "", "avx2"),
        ("Skylake", "", "avx2"),
        ("Ice Lake", "", "avx512_vnni"),
        ("Alder Lake", "", "avx2_vnni"),
        ("Zen 5", "", "avx512_vnni"),
        ("Zen 5, ZMM not saved", "", "avx2_vnni"),
        ("Zen 5", "avx2_vnni", "avx2_vnni"),
        ("Zen 5", "avx512", "avx2"),
        ("Ice Lake", "avx2_vnni", "avx2"),
        ("Alder Lake", "avx512_vnni", "avx2"),
    ],
)
def test_the_best_target_whose_features_are_all_there(choice, host, cap, target):
    assert choice("fleet", host, cap) == target


def test_a_host_that_lacks_a_feature_is_told_what_it_runs(choice):
    assert "runs avx512_vnni" in choice("vex", "Ice Lake")
    assert "runs no target" in choice("fleet", "Zen 5, YMM not saved")
    assert choice("vex", "Zen 5") == "avx2_vnni"


def test_a_target_stands_in_only_for_those_that_include_it(monkeypatch, tmp_path):
    default = plan.spaces_for

    def without_avx512(problem, machine):
        if machine.target.name == "avx512":
            raise UnsupportedError("no schedule")
        return default(problem, machine)

    monkeypatch.setattr(plan, "spaces_for", without_avx512)
    with pytest.raises(UnsupportedError, match="on avx512: no schedule"):
        tw.export(TEXT, tmp_path, targets=["avx512", "avx2_vnni"])
