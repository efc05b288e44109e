"""Other processes that build some kernels of a graph or a range into the cache, while this one
builds all.

They work from the end of the list, and nothing waits for them. So one that fails or hangs costs
only the time that it would have saved.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial

from tqdm import tqdm

from tilewright.problems.primitive import Primitive
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.runtime.module import CompiledModule
from tilewright.schedules.composite.composer import Composer
from tilewright.targets import affinity, host
from tilewright.targets.machine import Machine

Job = tuple[Problem, Config | None]

_WORTH_SECONDS = 4
"""The work that pays for a worker, which takes about half as long to import TVM."""
_HELPED = ContextVar("helped", default=False)
"""Whether the cores are taken already, so that a range within a graph starts no more workers."""
_PROGRAM = """
import pickle, sys
from tilewright.schedules.compiler import Composer, schedule
from tilewright.schedules.composite.workers import _HELPED
_HELPED.set(True)
machine, jobs = pickle.load(sys.stdin.buffer)
for problem, config in jobs:
    Composer(problem, machine, schedule).build(problem, config)
"""


@contextmanager
def helped(
    configs: Mapping[Problem, Config | None], machine: Machine
) -> Iterator[Callable[[], None]]:
    """Call what it gives after each build, in order. Workers start once builds prove to be slow."""
    waiting, start = list(configs.items()), time.monotonic()
    # On a GPU, the runs of nvcc overlap already.
    alone = machine.target.backend.on_device or _HELPED.get()
    spare = 0 if alone else min(len(affinity.cpus()), host.most_builders()) - 1

    def advance() -> None:
        nonlocal spare
        del waiting[0]
        jobs = [job for job in waiting[:0:-1] if isinstance(job[0], Primitive)]
        seconds = (time.monotonic() - start) / (len(configs) - len(waiting)) * len(jobs)
        if (count := min(spare, len(jobs), int(seconds / _WORTH_SECONDS) - 1)) > 0:
            spare = 0
            workers.callback(_HELPED.reset, _HELPED.set(True))
            for i in range(count):
                with suppress(OSError):
                    workers.enter_context(_worker(jobs[i::count], machine))

    with ExitStack() as workers:
        yield advance


def built(kernel: Composer, configs: Mapping[Problem, Config | None]) -> list[CompiledModule]:
    """Each problem's module, in order."""

    def build(problem: Problem) -> CompiledModule:
        module = kernel.build(problem, configs[problem])
        bar.update()
        advance()
        return module

    bar = tqdm(desc="compiling", total=len(configs), leave=False, disable=None, delay=2)
    with bar, helped(configs, kernel.machine) as advance:
        return kernel.build_all([partial(build, problem) for problem in configs])


@contextmanager
def _worker(jobs: Sequence[Job], machine: Machine) -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        tempfile.TemporaryFile() as given,
    ):
        pickle.dump((machine, jobs), given)
        given.seek(0)
        with affinity.unpinned():
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM],
                stdin=given,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"TMPDIR": folder},
            )
        try:
            yield
        finally:
            process.kill()
            process.wait()
