"""The OpenCL device that a user means, or a generic one to compile for."""

import os

from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.targets.backend import OPENCL
from tilewright.targets.machine import Machine
from tilewright.targets.opencl import driver
from tilewright.targets.opencl.hardware import ARCHITECTURES
from tilewright.targets.target import target_named

# The tuner's inputs must overflow this. NVIDIA reports its L1, and a CPU device a shared L3.
_GPU_CACHE, _CPU_CACHE = 48 << 20, 2 << 20


def resolve(name: str, threads: int | None, runnable: bool) -> Machine:
    """After `opencl:` comes an architecture, or else a device's index or part of its name.

    The default is the first GPU, or failing that the first device. Unless it must be `runnable`, a
    generic device stands in for an architecture that the host lacks. `threads` is ignored.
    """
    word = name.partition(":")[2]
    kind, choice = (word, "") if word in ARCHITECTURES else ("", word)
    try:
        ordinal = _chosen(kind, choice or os.environ.get(OPENCL.selector, ""))
    except UnsupportedError as reason:
        if runnable or choice:
            raise UnsupportedError(f"cannot run target {name}: {reason}") from None
        target, each = (
            target_named(f"opencl:{kind or 'portable'}"),
            ARCHITECTURES[kind or "portable"],
        )
        return Machine(f"generic {target}", target, each.cores, each.local_bytes)
    device = driver.devices()[ordinal]
    matching = (n for n, each in ARCHITECTURES.items() if each.dpas_lanes == device.dpas_lanes)
    found = next(matching, "portable")
    cores = max(1, device.units // ARCHITECTURES[found].units_per_core)
    local = min(device.local_bytes, ARCHITECTURES[kind or found].local_bytes)
    target = target_named(f"opencl:{kind or found}")
    cache = max(device.cache_bytes, _GPU_CACHE) if device.is_gpu else _CPU_CACHE
    return Machine(device.name, target, cores, local, cache, ordinal=ordinal)


def _chosen(kind: str, choice: str) -> int:
    devices = driver.devices()
    listed = "; ".join(f"{i} is {device.name}" for i, device in enumerate(devices))
    named = [
        i
        for i, device in enumerate(devices)
        if (i == int(choice) if choice.isdecimal() else choice.lower() in device.name.lower())
    ]
    if not named:
        raise InputError(
            f"no OpenCL device is {choice!r}; use opencl:{', opencl:'.join(ARCHITECTURES)}, or a "
            f"device's index or part of its name: {listed}"
        )
    lanes = ARCHITECTURES[kind].dpas_lanes if kind else 0
    if not (fitting := [i for i in named if lanes in (0, devices[i].dpas_lanes)]):
        raise UnsupportedError(
            f"it needs Intel's matrix units with sub-groups of {lanes}, and of the devices here "
            f"{listed}; export needs no device"
        )
    return min(fitting, key=lambda i: not devices[i].is_gpu)
