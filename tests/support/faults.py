"""A stand-in for the workers' build function, whose first few candidates go wrong in turn."""

import os
import signal
import subprocess
from pathlib import Path

from tilewright.runtime.module import CompiledModule, ParallelRegion, Routine
from tilewright.schedules.registry import default_config
from tilewright.tuner.measure import jobs
from tilewright.tuner.measure.device import device_for

PROBLEM = "matmul 32x48:48x64"

_PRODUCT = """
    for (int i = FIRST; i < LAST; i++)
        for (int j = 0; j < 64; j++) {
            double sum = 0;
            for (int k = 0; k < 48; k++) sum += (double)src[i * 48 + k] * wei[k * 64 + j];
            dst[i * 64 + j] = sum;
        }
"""


def _rows(first, last):
    return _PRODUCT.replace("FIRST", str(first)).replace("LAST", str(last))


KERNELS = {
    "top half": _rows(0, 16),
    "bottom half": _rows(16, 32),
    "overrun": _rows(0, 32) + "dst[32 * 64] = 0;",
    "writes its input": "src[0] = 0;",
    "hang": "for (;;);",
}


def build(problem, machine, config):
    """Each fault is claimed once, by making its folder in $FAULTS."""
    if config != default_config(problem, machine):
        for fault in ("raise", "killed", *KERNELS):
            try:
                Path(os.environ["FAULTS"], fault).mkdir()
            except FileExistsError:
                continue
            return _faulty(fault, problem, machine, config)
    return jobs.build(problem, machine, config)


def _faulty(fault, problem, machine, config):
    if fault == "raise":
        raise RuntimeError("the schedule gave up")
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    folder = Path(os.environ["FAULTS"], fault)
    start = "float *src = arguments[0], *wei = arguments[1], *dst = arguments[2];"
    (folder / "f.c").write_text(f"void f(void **arguments) {{ {start} {KERNELS[fault]} }}")
    subprocess.run(["cc", "-c", "-fPIC", "f.c"], cwd=folder, check=True)
    run = Routine(("src", "wei", "dst"), (ParallelRegion("f", 1),))
    module = CompiledModule(
        problem, machine.target, config, "fma", (folder / "f.o").read_bytes(), run
    )
    return device_for(machine).link(module)
