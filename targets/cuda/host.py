"""The GPU of this host, or a generic one to compile for."""

import ctypes

from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.targets.cuda import driver
from tilewright.targets.cuda.hardware import HOPPER
from tilewright.targets.machine import KIB, Machine
from tilewright.targets.target import Target, target_named

# Multiprocessors, and KiB of shared memory and of L2: an A100, A10, L40, H100, B200 and RTX 5090.
_GENERIC = {
    "sm_80": (108, 163, 40960),
    "sm_86": (72, 99, 6144),
    "sm_89": (142, 99, 98304),
    HOPPER: (132, 227, 51200),
    "sm_100": (148, 227, 129024),
    "sm_120": (170, 99, 98304),
}
_MULTIPROCESSORS, _L2_BYTES, _MAJOR, _MINOR, _SHARED_BYTES = 16, 38, 75, 76, 97


def resolve(name: str, threads: int | None, runnable: bool) -> Machine:
    """`cuda` is the GPU present and `cuda:ARCHITECTURE` one of that kind. Unless it must be
    `runnable`, a generic one stands in, which for `cuda` is a Hopper. `threads` is ignored."""
    wanted = name.partition(":")[2]
    if wanted and wanted not in _GENERIC:
        raise InputError(f"unknown target {name!r}; use cuda, cuda:{', cuda:'.join(_GENERIC)}")
    target = target_named(f"cuda:{wanted or _architecture() or HOPPER}")
    if (reason := refusal(target)) is None:
        model, device = ctypes.create_string_buffer(256), driver.current_device()
        driver.call("cuDeviceGetName", model, len(model), device)
        sizes = (_attribute(each) for each in (_MULTIPROCESSORS, _SHARED_BYTES, _L2_BYTES))
        return Machine(model.value.decode(), target, *sizes)
    if runnable:
        raise UnsupportedError(f"cannot run target {name}: {reason}; export needs no GPU")
    processors, shared, l2 = _GENERIC[target.name.removeprefix("cuda:")]
    return Machine(f"generic {target}", target, processors, shared * KIB, l2 * KIB)


def refusal(target: Target) -> str | None:
    """Why this process cannot run the target's code, or None if it can."""
    if reason := driver.refusal():
        return reason
    if target.name != f"cuda:{_architecture()}":
        return f"this GPU has compute capability {_attribute(_MAJOR)}.{_attribute(_MINOR)}"
    return None


def _architecture() -> str | None:
    """That of the GPU present, if it is one that is supported."""
    if driver.refusal():
        return None
    found = f"sm_{_attribute(_MAJOR)}{_attribute(_MINOR)}"
    return next((name for name in _GENERIC if name.rstrip("a") == found), None)


def _attribute(number: int) -> int:
    return driver.result("cuDeviceGetAttribute", number, driver.current_device())
