"""Checking many problems at once, each in a worker, on buffers that end at an unmapped page."""

from collections.abc import Iterator, Sequence

from tilewright.problems import Problem
from tilewright.targets.machine import Machine
from tilewright.tuner.measure.measurer import BUILD_SECONDS, Setup
from tilewright.tuner.measure.pool import Failure, Pool, RemoteCall


def verify(
    problems: Sequence[Problem], machine: Machine, extra_configs: int = 0, seed: int = 0
) -> Iterator[tuple[Problem, float | Failure]]:
    """Each problem's greatest error under its default config and some random ones, as it ends."""
    setup = Setup(timeout=BUILD_SECONDS)

    def call(problem: Problem) -> RemoteCall:
        arguments = problem, machine, extra_configs, seed
        # A large problem's reference runs once beforehand, and again for each kernel.
        return setup.call("check_guarded", problem, *arguments, kernels=2 + extra_configs)

    # Nothing is timed and the workers share the cores, so idle threads must not spin.
    with Pool(min(setup.workers(), len(problems)), OMP_WAIT_POLICY="passive") as pool:
        for position, result in pool.map(map(call, problems)):
            yield problems[position], result
