"""A stand-in for the workers' build function, whose first two candidates fault and stall."""

import os
from pathlib import Path

from tilewright import kernels
from tilewright.dsl.cuda import ptx
from tilewright.dsl.cuda.ir import cast, loop, word
from tilewright.dsl.cuda.program import CudaProgram
from tilewright.schedules.registry import default_config
from tilewright.tuner.measure import jobs
from tilewright.tuner.measure.device import device_for


def _fault():
    ptx.store("global", cast("uint64", 16), [word(0)])


def _stall():
    with loop(0, 30_000):
        ptx.run("nanosleep.u32 1000000")


def build(problem, machine, config):
    """Each fault is claimed once, by making its folder in $FAULTS."""
    for fault in (_fault, _stall) if config != default_config(problem, machine) else ():
        try:
            Path(os.environ["FAULTS"], fault.__name__).mkdir()
        except FileExistsError:
            continue
        program = CudaProgram(kernels.declare(problem), machine, "cuda cores")
        with program.grid(1, 32):
            fault()
        return device_for(machine).link(program.compile(config, "kernel"))
    return jobs.build(problem, machine, config)
