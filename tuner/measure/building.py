"""Building many kernels to hand over, on as many cores as pay for starting a worker."""

from collections.abc import Sequence

from tqdm import tqdm

from tilewright.problems import custom
from tilewright.problems.primitive import Primitive
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.runtime.module import CompiledModule
from tilewright.targets import host
from tilewright.targets.machine import Machine
from tilewright.tuner.check import first_build
from tilewright.tuner.measure.pool import Pool, RemoteCall

_KERNELS_A_WORKER = 12
_PARTS = 4
"""A range takes about as long as so many fixed problems."""
_SECONDS = 3600


def build_all(jobs: Sequence[tuple[Problem, Machine, Config, str]]) -> list[CompiledModule]:
    """What `first_build.build` gives for each. What fails in a worker is built here, to raise."""
    shared = [i for i, (problem, *_) in enumerate(jobs) if isinstance(problem, Primitive)]
    work = sum(_PARTS if jobs[i][0].ranges else 1 for i in shared)
    workers = min(work // _KERNELS_A_WORKER, host.default_threads(), host.most_builders())
    modules: dict[int, CompiledModule] = {}
    with tqdm(desc="compiling", total=len(jobs), unit="kernel", leave=False, disable=None) as bar:
        if workers > 1 and not custom.loading:
            calls = (RemoteCall(f"{first_build.__name__}:build", jobs[i], _SECONDS) for i in shared)
            with Pool(workers) as pool:
                for position, result in pool.map(calls):
                    if isinstance(result, CompiledModule):
                        modules[shared[position]] = result
                        bar.update()
        for i in sorted({*range(len(jobs))} - modules.keys()):
            modules[i] = first_build.build(*jobs[i])
            bar.update()
    return [modules[i] for i in range(len(jobs))]
