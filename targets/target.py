"""Targets: the sets of processor features that kernels are compiled for."""

from dataclasses import dataclass
from typing import NamedTuple

from tilewright.problems.errors import InputError
from tilewright.targets.backend import DEVICE_BACKENDS, Backend, backend_of


class Feature(NamedTuple):
    """How a host tells that it has an extension: Python reads `flag`, and a bundle the rest."""

    flag: str
    """Its name in /proc/cpuinfo."""
    word: tuple[int, int, int]
    """CPUID's leaf, subleaf and register (EAX is 0), or a key of the auxiliary vector."""
    bit: int
    state: int = 0
    """The bits of XCR0 for the registers that the operating system must save."""


YMM_STATE, ZMM_STATE, TILE_STATE = 0x6, 0xE6, 0x60000
_HWCAP, _HWCAP2 = (16, 0, 0), (26, 0, 0)

# By the names that LLVM gives them.
FEATURES = {
    "fma": Feature("fma", (1, 0, 2), 12, YMM_STATE),
    "f16c": Feature("f16c", (1, 0, 2), 29, YMM_STATE),
    "avx2": Feature("avx2", (7, 0, 1), 5, YMM_STATE),
    "bmi2": Feature("bmi2", (7, 0, 1), 8),
    "avxvnni": Feature("avx_vnni", (7, 1, 0), 4, YMM_STATE),
    "avx512f": Feature("avx512f", (7, 0, 1), 16, ZMM_STATE),
    "avx512dq": Feature("avx512dq", (7, 0, 1), 17, ZMM_STATE),
    "avx512bw": Feature("avx512bw", (7, 0, 1), 30, ZMM_STATE),
    "avx512vl": Feature("avx512vl", (7, 0, 1), 31, ZMM_STATE),
    "avx512vnni": Feature("avx512_vnni", (7, 0, 2), 11, ZMM_STATE),
    "avx512bf16": Feature("avx512_bf16", (7, 1, 0), 5, ZMM_STATE),
    "amx-bf16": Feature("amx_bf16", (7, 0, 3), 22, TILE_STATE),
    "amx-tile": Feature("amx_tile", (7, 0, 3), 24, TILE_STATE),
    "amx-int8": Feature("amx_int8", (7, 0, 3), 25, TILE_STATE),
    "amx-fp16": Feature("amx_fp16", (7, 1, 0), 21, TILE_STATE),
    "neon": Feature("asimd", _HWCAP, 1),
    "dotprod": Feature("asimddp", _HWCAP, 20),
    "i8mm": Feature("i8mm", _HWCAP2, 13),
    "bf16": Feature("bf16", _HWCAP2, 14),
}


@dataclass(frozen=True)
class Target:
    """A CPU runs it if it has all its `features`. `vector_bits` and `registers` describe a CPU."""

    name: str
    architecture: str
    features: frozenset[str] = frozenset()
    vector_bits: int = 0
    registers: int = 0

    @property
    def backend(self) -> Backend:
        return backend_of(self.name)

    @property
    def lanes(self) -> int:
        """32-bit values in one vector."""
        return self.vector_bits // 32

    def __str__(self) -> str:
        return self.name


_AVX2 = frozenset({"avx2", "fma", "f16c", "bmi2"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_VNNI = _AVX512 | {"avx512vnni"}
_BF16 = _VNNI | {"avx512bf16"}
_AMX = _BF16 | {"amx-tile", "amx-bf16", "amx-int8"}
_DOTPROD = frozenset({"neon", "dotprod"})

# Of the targets that a host runs, the last is preferred. It need not include those before it.
CPU_TARGETS = {
    target.name: target
    for target in (
        Target("avx2", "x86_64", _AVX2, 256, 16),
        Target("avx2_vnni", "x86_64", _AVX2 | {"avxvnni"}, 256, 16),
        Target("avx512", "x86_64", _AVX512, 512, 32),
        Target("avx512_vnni", "x86_64", _VNNI, 512, 32),
        Target("avx512_bf16", "x86_64", _BF16, 512, 32),
        Target("amx", "x86_64", _AMX, 512, 32),
        Target("amx_fp16", "x86_64", _AMX | {"amx-fp16"}, 512, 32),
        Target("neon", "aarch64", frozenset({"neon"}), 128, 32),
        Target("neon_dotprod", "aarch64", _DOTPROD, 128, 32),
        Target("neon_i8mm", "aarch64", _DOTPROD | {"i8mm"}, 128, 32),
        Target("neon_bf16", "aarch64", _DOTPROD | {"i8mm", "bf16"}, 128, 32),
    )
}


def target_named(name: str) -> Target:
    """A target by its full name, which for a device is `BACKEND:ARCHITECTURE`."""
    backend, colon, architecture = name.partition(":")
    if colon and backend in DEVICE_BACKENDS:
        return Target(name, backend, frozenset({architecture}))
    if name not in CPU_TARGETS:
        raise InputError(f"unknown target {name!r}")
    return CPU_TARGETS[name]


def target_names() -> str:
    """What a user may ask for, as words for a message."""
    *most, last = "host", *CPU_TARGETS, *DEVICE_BACKENDS
    return f"{', '.join(most)} or {last}"
