"""When OpenMP binds threads, the one that loaded it is pinned. The process still has every CPU."""

import json
import os
import subprocess
import sys

import pytest

CPUS = sorted(os.sched_getaffinity(0))[:2]
PROGRAM = """
import ctypes, json, os, sys
os.sched_setaffinity(0, {cpus})
if sys.argv[1:]:
    ctypes.CDLL(sys.argv[1])
from tilewright.spaces import affinity, host
from tilewright.tuner.pool import Call, Pool
host._quotas = tuple
seen = dict(threads=host.resolve(threads=2).threads, default=host.default_threads())
seen["places"] = len(affinity._places(ctypes.CDLL("libgomp.so.1")))
with affinity.unpinned():
    seen["child"] = int(os.popen("nproc").read())
if {worker}:
    with Pool(1) as pool:
        pool.call(Call("tilewright.spaces.host:resolve", (), 60))
        seen["worker"] = len(pool.call(Call("os:sched_getaffinity", (0,), 60)))
print(json.dumps([seen, len(os.sched_getaffinity(0))]))
"""


@pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")
@pytest.mark.parametrize(
    ("variable", "value", "loaded", "worker"),
    [
        ("OMP_PROC_BIND", "true", "", False),
        ("OMP_PLACES", "threads", "same", True),
        ("OMP_PROC_BIND", "spread", "copy", False),
        ("GOMP_CPU_AFFINITY", " ".join(map(str, CPUS)), "copy", False),
    ],
)
def test_binding_takes_no_cpu_away(variable, value, loaded, worker, tmp_path):
    first = ["libgomp.so.1"] if loaded else []
    if loaded == "copy":  # As a wheel ships it, under a name of its own.
        path = subprocess.check_output(["cc", "-print-file-name=libgomp.so.1"], text=True).strip()
        with open(path, "rb") as file:
            code = file.read().replace(b"libgomp.so.1\0", b"libgomp-x.so\0")
        first = [tmp_path / "libgomp-x.so"]
        first[0].write_bytes(code)
    environment = {k: v for k, v in os.environ.items() if "OMP_" not in k} | {variable: value}
    command = [sys.executable, "-c", PROGRAM.format(cpus=tuple(CPUS), worker=worker), *first]
    seen, pinned_to = json.loads(subprocess.check_output(command, env=environment))
    assert seen == dict.fromkeys(seen, 2)
    assert pinned_to == 1
