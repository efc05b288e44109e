"""Timing one kernel as a model runs it: activations warm, and weights where the rest leave them.

A model that fits the L2 caches leaves its weights there. One that fits half of L3 leaves them in
that, so calls take turns over enough copies to overflow L2. Otherwise they come from memory, so
they are flushed before each call.
"""

import ctypes
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

from tilewright.problems.places import PACKED
from tilewright.runtime import toolchain
from tilewright.runtime.executable import Executable
from tilewright.runtime.portable.library import Library
from tilewright.runtime.portable.memory import address, lasting
from tilewright.targets.machine import Machine
from tilewright.targets.sizes import ceil_div
from tilewright.tuner.check.case import Case
from tilewright.tuner.measure.device import LinkedKernel

_MOST_COPIES = 128


def copies_for(machine: Machine, footprint: int | None, packed_bytes: int) -> int:
    """How many copies of a kernel's weights calls go through; 0 if one is flushed instead."""
    near = machine.threads * machine.l2
    if footprint is None or footprint > max(near, machine.l3 // 2):
        return 0
    if footprint <= near or not packed_bytes:
        return 1
    return min(ceil_div(min(footprint, 3 * near), packed_bytes), _MOST_COPIES)


class ContextRunner:
    """`footprint` is the bytes of the model's weights. Without one, they are taken to be many."""

    def __init__(
        self, machine: Machine, binary: LinkedKernel, case: Case, footprint: int | None
    ) -> None:
        size = binary.module.packed_bytes
        copies = copies_for(machine, footprint, size)
        self._flushes, self._packed = (
            size and not copies,
            [lasting(size) for _ in range(copies or 1)],
        )
        executable = Executable(replace(binary.module, code=binary.linked), linked=True)
        addresses = {name: buffer.address for name, buffer in case.buffers.items()}
        sets = (addresses | {PACKED: address(each)} for each in self._packed)
        self._timer, self._case = executable.raw_timer(*sets, at=case.sizes), case

    def run(self) -> None:
        self._timer(1)

    def time(self, calls: int, cold: bool) -> float:
        if not self._flushes:
            return self._timer(calls) / calls
        total, (packed,) = 0.0, self._packed
        for _ in range(calls):
            _library().flush(ctypes.c_void_p(address(packed)), ctypes.c_size_t(packed.size))
            total += self._timer(1)
        return total / calls


@cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("flush.c")
        toolchain.run("cc", source, "-O2", "-fPIC", "-shared", "-o", "flush.so", cwd=Path(folder))
        return Library(Path(folder, "flush.so").read_bytes(), "flush", permanent=True).symbols
