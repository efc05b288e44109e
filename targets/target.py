"""Targets: the instruction sets that kernels are compiled for."""

from dataclasses import dataclass

from tilewright.problems.errors import InputError
from tilewright.targets.backend import DEVICE_BACKENDS, Backend, backend_of


@dataclass(frozen=True)
class Target:
    """`features` are named as LLVM names them; `vector_bits` and `registers` describe a CPU."""

    name: str
    architecture: str
    features: frozenset[str] = frozenset()
    vector_bits: int = 0
    registers: int = 0

    @property
    def backend(self) -> Backend:
        return backend_of(self.name)

    @property
    def is_gpu(self) -> bool:
        return self.backend.on_device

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

# Within an architecture, each target includes those before it.
CPU_TARGETS = {
    target.name: target
    for target in (
        Target("avx2", "x86_64", _AVX2, 256, 16),
        Target("avx512", "x86_64", _AVX512, 512, 32),
        Target("avx512_vnni", "x86_64", _VNNI, 512, 32),
        Target("avx512_bf16", "x86_64", _BF16, 512, 32),
        Target("amx", "x86_64", _AMX, 512, 32),
        Target("neon", "aarch64", frozenset({"neon"}), 128, 32),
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
