"""Running the kernels of every x86 target on any x86 host, natively as far as the host allows."""

import ctypes
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

from tilewright.targets import host
from tilewright.targets.target import CPU_TARGETS

AMX_EMULATOR = Path(__file__).with_name("amx_emulator.c")
TILE_INSTRUCTIONS = ("configure", "release", "zero", "load", "store", "multiply")

_refusal = host.refusal


def is_native(target):
    return _refusal(CPU_TARGETS[target]) is None


@contextmanager
def emulated(target):
    """Within it, this process builds and runs kernels of the target, if both are for x86."""
    with ExitStack() as patches:
        if target.startswith(("avx", "amx")) and is_native("avx2") and not is_native(target):
            patches.enter_context(
                mock.patch.object(
                    host, "refusal", lambda t: None if t.name == target else _refusal(t)
                )
            )
            if target.startswith("amx"):
                _amx_emulator().amx_emulate()
            if not target.startswith("amx") or not is_native("avx512_bf16"):
                patches.enter_context(_without_avx512())
        yield


@contextmanager
def counting_tile_instructions():
    """Gives a dict which, at the end, holds how many of each kind the emulator ran."""
    counts = (ctypes.c_long * len(TILE_INSTRUCTIONS)).in_dll(_amx_emulator(), "amx_counts")
    counts[:], found = [0] * len(TILE_INSTRUCTIONS), {}
    yield found
    found.update(zip(TILE_INSTRUCTIONS, counts, strict=True))


@cache
def _amx_emulator():
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "amx.so")
        flags = ["-O2", "-mfma", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, AMX_EMULATOR, "-o", library, "-lm"], check=True)
        return ctypes.CDLL(str(library))


def _without_avx512():
    from support.avx512 import for_avx2
    from tilewright.dsl.cpu.program import CpuProgram

    build = CpuProgram._build

    def rebuilt(program, prefix):
        module, *routines = build(program, prefix)
        return for_avx2(module), *routines

    return mock.patch.object(CpuProgram, "_build", rebuilt)
