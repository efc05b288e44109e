"""Running Arm kernels on any host, under QEMU."""

import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tilewright.problems import sizes
from tilewright.problems.places import PACKED, aligned

COMPILER, QEMU = "aarch64-linux-gnu-gcc", ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")


def require():
    if not (shutil.which(COMPILER) and shutil.which(QEMU[0])):
        pytest.skip(f"needs {COMPILER} and {QEMU[0]}")


@cache
def _folder():
    folder, source = tempfile.TemporaryDirectory(), Path(__file__).with_name("qemu_kernel.c")
    subprocess.run([COMPILER, source, "-o", "run"], cwd=folder.name, check=True)
    return folder


def run(module, case):
    """Pack, then call the kernel on a case's buffers. Scratch memory starts as NaN."""
    folder = Path(_folder().name)
    (folder / "kernel.o").write_bytes(module.code)
    link = COMPILER, "-shared", "kernel.o", "-lm", "-o", "kernel.so"
    subprocess.run(link, cwd=folder, check=True)
    memory, words = [], []

    def add(array):
        memory.append(array)
        return len(memory) - 1

    def scratch(size):
        return add(np.full(aligned(sizes.evaluated(size, case.sizes)), 0xFF, np.uint8))

    own = {buffer: add(buffer.data) for buffer in dict.fromkeys(case.buffers.values())}
    numbers = {name: own[buffer] for name, buffer in case.buffers.items()}
    numbers |= {name: add(np.array([n], np.int64).view(np.uint8)) for name, n in case.sizes.items()}
    numbers[PACKED] = scratch(module.packed_bytes)
    for routine in filter(None, (module.pack, module.run)):
        shared, threads = scratch(routine.shared_bytes), max(r.threads for r in routine.regions)
        first, *_ = [scratch(routine.own_bytes) for _ in range(threads)]
        given = len(routine.arguments), *map(numbers.get, routine.arguments)
        for region in routine.regions:
            words += [region.symbol, region.threads, shared, first, *given]
    lengths = [array.size for array in memory]
    command = *QEMU, "./run", "./kernel.so", *map(str, (len(memory), *lengths, *words))
    before = b"".join(array.tobytes() for array in memory)
    after = subprocess.run(command, cwd=folder, input=before, stdout=subprocess.PIPE, check=True)
    arrays = np.split(np.frombuffer(after.stdout, np.uint8), np.cumsum(lengths))
    for name in case.problem.outputs:
        case.buffers[name].data[:] = arrays[numbers[name]]
    for name, buffer in case.buffers.items():
        assert np.array_equal(buffer.data, arrays[numbers[name]]), f"{name} was written"
