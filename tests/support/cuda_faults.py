"""A stand-in for the workers' build function, whose first two candidates fault and stall."""

import os
from pathlib import Path

from tilewright import kernels
from tilewright.lang import cast, cuda
from tilewright.schedules.registry import default_config
from tilewright.tuner.measure import jobs
from tilewright.tuner.measure.device import device_for


def _fault(grid):
    grid.store("global", cast(16, "uint64"), [cuda.word(0)])


def _stall(_):
    with cuda.loop(0, 30_000):
        cuda.asm("nanosleep.u32 1000000")


def build(problem, machine, config):
    """Each fault is claimed once, by making its folder in $FAULTS."""
    for fault in (_fault, _stall) if config != default_config(problem, machine) else ():
        try:
            Path(os.environ["FAULTS"], fault.__name__).mkdir()
        except FileExistsError:
            continue
        loops = cuda.Loops(kernels.declare(problem), machine, config)
        with loops.launch(1, 32) as grid:
            fault(grid)
        return device_for(machine).link(loops.program().compile(config, "kernel"))
    return jobs.build(problem, machine, config)
