"""Running AMX kernels on any AVX-512 host: natively where it has AMX, and otherwise emulated."""

import ctypes
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import pytest

from tilewright.spaces import host
from tilewright.spaces.target import CPU_TARGETS

EMULATOR = Path(__file__).with_name("amx_emulator.c")
KINDS = ("configure", "release", "zero", "load", "store", "multiply")


def is_native():
    return host.refusal(CPU_TARGETS["amx"]) is None


def require_avx512():
    if reason := host.refusal(CPU_TARGETS["avx512"]):
        pytest.skip(f"emulating AMX needs AVX-512: {reason}")


@cache
def _emulator():
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "amx.so")
        flags = ["-O2", "-mfma", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, EMULATOR, "-o", library, "-lm"], check=True)
        return ctypes.CDLL(str(library))


@contextmanager
def amx(needs="avx512"):
    """Within it the target `amx` runs. Gives a function that counts tile instructions so far,
    or None on real hardware. `needs` is the target that the rest of the kernel's code is for.
    """
    if is_native():
        yield None
        return
    require_avx512()
    if reason := host.refusal(CPU_TARGETS[needs]):
        pytest.skip(f"the code around the tiles cannot run: {reason}")
    _emulator().amx_emulate()
    counts = (ctypes.c_long * len(KINDS)).in_dll(_emulator(), "amx_counts")
    counts[:] = [0] * len(KINDS)
    refusal = host.refusal
    with mock.patch.object(host, "refusal", lambda t: None if t.name == "amx" else refusal(t)):
        yield lambda: dict(zip(KINDS, counts, strict=True))
