"""A CPU's peak arithmetic and bandwidth, measured by probe.c."""

import ctypes
import json
import re
import tempfile
from ctypes import c_double, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path

from tilewright.runtime import cache as disk
from tilewright.runtime import toolchain
from tilewright.runtime.portable.library import Library
from tilewright.runtime.portable.memory import Array, address, lasting
from tilewright.targets.instructions import MMAS, TILE_REGISTERS, Mma
from tilewright.targets.machine import Machine
from tilewright.targets.target import Target

_SOURCE = Path(__file__).with_suffix(".c")
_SAMPLES = 6
_LARGEST_FOOTPRINT = 256 << 20
_LARGEST_BALLAST = 1 << 30


def peak(machine: Machine, instructions: str) -> float:
    """Operations a second of the first of the instructions that the target has, or 0."""
    target = machine.target
    named = (MMAS[word] for word in re.findall(r"\w+", instructions) if word in MMAS)
    if not (mma := next((each.on(target) for each in named if each.runs_on(target)), None)):
        return 0.0
    work = machine.threads * len(_accumulators(target, mma)) * 2 * mma.m * mma.n * mma.k
    rounds = 20_000 if mma.has_tile_registers else 200_000
    run = _library(target, mma).arithmetic
    seconds = min(run(machine.threads, rounds) for _ in range(_SAMPLES))
    return _best_yet(f"peak {mma.name}", machine, work * rounds / seconds)


def bandwidth(machine: Machine, footprint: int) -> float:
    """Bytes a second in reading the power of two at or below `footprint`, again and again."""
    size = min(1 << max(footprint, 4096 * machine.threads).bit_length() - 1, _LARGEST_FOOTPRINT)
    passes = max(1, (64 << 20) // size)
    data, run = _filled(size), _library(machine.target).stream
    seconds = min(run(machine.threads, address(data), size, passes) for _ in range(_SAMPLES))
    return _best_yet(f"bandwidth {size}", machine, size * passes / seconds)


def empty_caches(machine: Machine) -> None:
    """Read enough other data, on every thread, to push out whatever the caches hold."""
    data = _ballast(min(3 * (machine.l3 + machine.threads * machine.l2), _LARGEST_BALLAST))
    _library(machine.target).stream(machine.threads, address(data), data.size, 1)


def _filled(size: int) -> Array:
    data = lasting(size)
    data[:] = 1  # Pages that were never written are all one page.
    return data


_ballast = cache(_filled)


def _best_yet(what: str, machine: Machine, rate: float) -> float:
    """A shared machine can run at half speed for seconds, so its best on record stands."""
    key = f"{what} {machine.model} {machine.target} {machine.threads} {_SOURCE.read_text()}"
    if rate <= (known := float(disk.read(key) or 0)):
        return known
    disk.write(key, repr(rate).encode())
    return rate


def _accumulators(target: Target, mma: Mma) -> range:
    """Enough to hide the instruction's latency, in registers that a function need not save."""
    if target.architecture == "aarch64":
        return range(16, 32)
    return range(2, TILE_REGISTERS) if mma.uses_tiles else range(3, target.registers)


def compiler_flags(target: Target, mma: Mma | None = None) -> list[str]:
    """What makes probe.c time one of the instructions, or none."""

    def each(registers: range, assembly: str) -> str:
        return f".irp i,{','.join(map(str, registers))}\n{assembly}\n.endr"

    if target.architecture == "aarch64":
        start, end, flags = each(range(16, 32), "movi v\\i\\().4s, 0"), "", []
        flags += [f"-march=armv8.2-a+{'+'.join(mma.features)}"] if mma and mma.features else []
        bank = "v"
        start += "\nmovi v0.4s, 0\nmovi v1.4s, 0"
    else:
        start, end = "vzeroall", "vzeroupper"
        bank = "%%zmm" if target.vector_bits == 512 else "%%ymm"
        flags = ["-mavx512f" if target.vector_bits == 512 else "-mavx2"]
        if mma and mma.uses_tiles:
            start, end, bank = "ldtilecfg (%0)", "tilerelease", "%%tmm"
        elif target.registers == 32:
            start += "\n" + each(range(16, 32), "vpxord %%zmm\\i, %%zmm\\i, %%zmm\\i")
    step = ""
    if mma:
        a, b, t, c = (bank + number for number in ("0", "1", "2", "\\i\\()"))
        one = getattr(mma, target.architecture).format(name=mma.name, a=a, b=b, t=t, c=c)
        # Without AVX-512 there is no EVEX encoding, which the assembler may prefer.
        step = each(_accumulators(target, mma), "%{vex3%} " * (bank == "%%ymm") + one)
    macros = {"START": start, "STEP": step, "END": end, "VECTOR_BYTES": target.vector_bits // 8}
    return [*flags, *(f"-D{macro}={json.dumps(value)}" for macro, value in macros.items())]


@cache
def _library(target: Target, mma: Mma | None = None) -> ctypes.CDLL:
    flags = *toolchain.C_FLAGS, *compiler_flags(target, mma), *toolchain.RUNTIME_LINK_FLAGS
    with tempfile.TemporaryDirectory() as folder:
        toolchain.run("cc", _SOURCE, *flags, "-o", "probe.so", cwd=Path(folder))
        symbols = Library(Path(folder, "probe.so").read_bytes(), "probe", permanent=True).symbols
    symbols.arithmetic.restype = symbols.stream.restype = c_double
    symbols.arithmetic.argtypes = [c_int, c_int64]
    symbols.stream.argtypes = [c_int, c_void_p, c_int64, c_int64]
    return symbols
