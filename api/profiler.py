"""Where the time of a model or a graph goes: each kernel, timed within whole calls."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tilewright.compiler import bound
from tilewright.deploy.database.records import FilePath
from tilewright.deploy.lookup import tuned
from tilewright.dsl.lang import Call
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.model import Model, problem_in
from tilewright.problems.network import Network
from tilewright.problems.problem import Problem
from tilewright.runtime.executable import Executable
from tilewright.schedules.compiler import schedule
from tilewright.schedules.composite.composer import Composer
from tilewright.schedules.registry import default_config, for_target
from tilewright.targets import host
from tilewright.tuner.report import units


@dataclass(frozen=True)
class KernelTime:
    """A kernel that a call runs `count` times, in so many `seconds` and `operations` in all."""

    problem: Problem
    count: int
    seconds: float
    operations: int


class Profile(list[KernelTime]):
    """The kernels of one request, the slowest first."""

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self)

    def __str__(self) -> str:
        lines = (
            f"{units.duration(k.seconds):>8} {k.seconds / self.seconds:4.0%} "
            f"{units.rate(k.operations / k.seconds):>10} {k.count:4} x {k.problem.text}"
            for k in self
        )
        return "\n".join([*lines, f"{units.duration(self.seconds):>8} in all"])


def profile(
    model: Model | Network,
    *requests: Mapping[str, object],
    db: FilePath | None = None,
    target: str = "host",
    threads: int | None = None,
    rounds: int = 5,
) -> list[Profile]:
    """A profile for each request, which holds the inputs of one call, and a graph's constants.

    Times are medians over the `rounds`. The kernels are those that `compile` would give.
    """
    if not isinstance(model, Model | Network):
        raise InputError(f"profile takes a model or a graph, not a {type(model).__name__}")
    if not requests or not all(isinstance(each, Mapping) for each in requests) or rounds < 1:
        raise InputError("profile takes one or more dicts of inputs, and one round or more")
    network, machine = for_target(problem_in(model), target), host.resolve(target, threads)
    if machine.target.backend.on_device:
        raise UnsupportedError("profile times CPU kernels; on a GPU, use its maker's profiler")
    config = (db and tuned(db, network, machine).config) or default_config(network, machine)
    whole = schedule(network, machine, config)
    assert isinstance(network, Network) and isinstance(whole, Composer)
    executable = Executable(whole.compile(config, "kernel"), machine.threads)
    calls = executable.traced()
    steps = [step for step in network.arranged(config).steps if not step.constant]
    starts = np.cumsum([0, *(len(c.routine.regions) for c in whole.run if isinstance(c, Call))])[
        :-1
    ]
    run = bound(model, executable.kernel) if isinstance(model, Model) else None
    profiles = []
    for request in requests:
        for _ in range(1 + rounds):
            (run.context() if run else executable.kernel)(**request)
        seconds = np.median([np.add.reduceat(each, starts) for _, each in calls[-rounds:]], axis=0)
        found: dict[Problem, list[tuple[float, int]]] = {}
        for step, took in zip(steps, seconds.tolist(), strict=True):
            operations = step.problem.at(step.point(calls[-1][0])).operations
            found.setdefault(step.problem, []).append((took, operations))
        kernels = (
            KernelTime(problem, len(each), sum(t for t, _ in each), sum(n for _, n in each))
            for problem, each in found.items()
        )
        profiles.append(Profile(sorted(kernels, key=lambda kernel: -kernel.seconds)))
    return profiles
