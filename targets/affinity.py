"""The CPUs that this process was given, which a thread's own mask does not always tell.

Under any of the `BINDING` variables, each copy of OpenMP pins the thread that loads it to a place.
Threads, subprocesses and further copies that start from that thread then see only that place.
"""

import ctypes
import os
import re
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


def cpus() -> Set[int]:
    """Those of OpenMP's places, if it binds threads, and otherwise those of this thread."""
    return (any(map(os.environ.get, BINDING)) and _bound_cpus()) or os.sched_getaffinity(0)


@contextmanager
def unpinned() -> Iterator[None]:
    """Let the threads and subprocesses that start within use all our CPUs."""
    every, own = cpus(), os.sched_getaffinity(0)
    if every != own:
        os.sched_setaffinity(0, every)
    try:
        yield
    finally:
        if every != own:
            os.sched_setaffinity(0, own)


@cache
def _bound_cpus() -> frozenset[int]:
    """Load the kernels' OpenMP where it sees the places of any copy that another package loaded."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    found: set[int] = set()
    for path in set(re.findall(r"/.*/libgomp[^/\n]*$", maps, re.MULTILINE)):
        with suppress(OSError):  # Its file may be gone.
            found |= _places(ctypes.CDLL(path, os.RTLD_NOLOAD))
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, own | found)
    with suppress(OSError):  # A host that only queries need not have it.
        found |= _places(ctypes.CDLL("libgomp.so.1"))
    if os.sched_getaffinity(0) > own:
        os.sched_setaffinity(0, own)
    return frozenset(found)


def _places(openmp: ctypes.CDLL) -> set[int]:
    found: set[int] = set()
    for place in range(openmp.omp_get_num_places()):
        numbers = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, numbers)
        found.update(numbers)
    return found
