"""The machine that this process runs on, and the targets that it can run."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.targets import affinity
from tilewright.targets.backend import backend_of
from tilewright.targets.machine import KIB, Machine
from tilewright.targets.target import CPU_TARGETS, FEATURES, TILE_STATE, Target, target_names

_BUILDER_BYTES = 400 << 20
MAX_THREADS = 1024

_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


def resolve(target: str = "host", threads: int | None = None, runnable: bool = True) -> Machine:
    """The machine that a user means by a target's name and a thread count.

    A target that this host cannot run is an error, unless `runnable` is false, as it is for
    exporting and querying: it then stands for a generic machine of that kind.
    """
    if threads is not None and (type(threads) is not int or not 1 <= threads <= MAX_THREADS):
        raise InputError(f"threads is {threads!r}; use a whole number from 1 to {MAX_THREADS}")
    machine: Machine = backend_of(target).resolve(str(target).lower(), threads, runnable)
    return machine


def resolve_cpu(name: str, threads: int | None, runnable: bool) -> Machine:
    if name != "host" and name not in CPU_TARGETS:
        raise InputError(f"unknown target {name!r}; use {target_names()}")
    chosen = best_target() if name == "host" else CPU_TARGETS[name]
    affinity.cpus()  # OpenMP must see them all when it loads, however many threads are asked for.
    threads = threads or default_threads()
    if not runnable and refusal(chosen):
        return Machine(f"generic {chosen}", chosen, threads)
    require(chosen)
    return Machine(model(), chosen, threads, *_cache_sizes())


def model() -> str:
    """The processor's name, with its numbers: a virtual machine may say only "AMD EPYC"."""
    info = _cpuinfo()
    if "cpu family" in info:
        return f"{info.get('model name', '')} (family {info['cpu family']} model {info['model']})"
    return f"AArch64 (implementer {info.get('CPU implementer')} part {info.get('CPU part')})"


def refusal(target: Target) -> str | None:
    """Why this process cannot run the target's code, or None if it can."""
    if target.architecture != platform.machine():
        return f"it is for {target.architecture}, and this host is {platform.machine()}"
    if missing := _missing_features(target):
        return f"this CPU lacks {', '.join(missing)}"
    uses_tiles = any(FEATURES[name].state == TILE_STATE for name in target.features)
    return _request_tiles() if uses_tiles else None


def require(target: Target) -> None:
    """Make the target's code safe to run in this process, or say why it is not."""
    if reason := refusal(target):
        names = ", ".join(t.name for t in runnable_targets()) or "another host"
        raise UnsupportedError(f"cannot run target {target}: {reason}; use {names}")


def runnable_targets() -> list[Target]:
    """The CPU targets that run here, the best last."""
    return [target for target in CPU_TARGETS.values() if refusal(target) is None]


def best_target() -> Target:
    if not (targets := runnable_targets()):
        raise UnsupportedError(f"{model()} runs no target: AVX2 with FMA, or NEON, is needed")
    return targets[-1]


def fallback_reason() -> str | None:
    """Why `host` is a lesser target than the CPU's features would allow, if it is."""
    present = [target for target in CPU_TARGETS.values() if not _missing_features(target)]
    return refusal(present[-1]) if present else None


def default_threads() -> int:
    """`OMP_NUM_THREADS`, or else the CPUs that affinity and a container's quota leave us."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return min(int(asked), MAX_THREADS)
    return min([len(affinity.cpus()), MAX_THREADS, *_quotas()])


def most_builders() -> int:
    """The compiler processes that fit in half of our memory, a container's limit included."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    files = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
    limits = [int(text) for file in files if (text := _read(Path(file)).strip()).isdecimal()]
    return max(2, min([memory, *limits]) // 2 // _BUILDER_BYTES)


def _quotas() -> Iterator[int]:
    """The CPUs that our control group and each one above it allow, under cgroup v2 or v1."""
    for line in _read(Path("/proc/self/cgroup")).splitlines() or ["0::/"]:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, files = "/sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, files = "/sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        for folder in (Path(group), *Path(group).parents):
            limit = " ".join(_read(Path(f"{root}{folder}", file)) for file in files)
            quota, _, period = limit.partition(" ")
            if quota.isdecimal():
                yield math.ceil(int(quota) / int(period))


def _missing_features(target: Target) -> list[str]:
    info = _cpuinfo()
    flags = info.get("flags", info.get("Features", "")).split()
    return sorted(name for name in target.features if FEATURES[name].flag not in flags)


@cache
def _request_tiles() -> str | None:
    """Linux faults on tile instructions until the process has asked for room to save them."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.syscall(_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA) == 0:
        return None
    return f"Linux did not permit AMX ({os.strerror(ctypes.get_errno())})"


@cache
def _cpuinfo() -> dict[str, str]:
    first = _read(Path("/proc/cpuinfo")).partition("\n\n")[0]
    fields = (line.partition(":") for line in first.splitlines())
    return {name.strip(): value.strip() for name, _, value in fields}


@cache
def _cache_sizes() -> tuple[int, int, int]:
    """Bytes of L1 data, L2 and L3; 0 for a level that the system does not describe."""
    sizes = {}
    for index in Path(f"/sys/devices/system/cpu/cpu{min(os.sched_getaffinity(0))}").glob("cache/*"):
        size = _read(index / "size").removesuffix("K")
        if size.isdecimal() and _read(index / "type") != "Instruction":
            sizes[_read(index / "level")] = int(size) * KIB
    return sizes.get("1", 0), sizes.get("2", 0), sizes.get("3", 0)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
