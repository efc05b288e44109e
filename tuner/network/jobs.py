"""What workers do for a network: build its kernels, and time them in whole calls.

A replay calls the kernels one after another over one scratch area, each with packed weights of its
own, so every kernel finds the caches as in the compiled network. Changing one needs no linking.
"""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from tilewright.problems.network import Network, Step
from tilewright.problems.places import SHARED
from tilewright.problems.problem import Problem
from tilewright.problems.tensor import TensorSpec
from tilewright.runtime.config import Config
from tilewright.runtime.executable import Executable, link
from tilewright.runtime.portable.memory import Array, address, lasting
from tilewright.schedules import compiler
from tilewright.schedules.composite.composer import Composer
from tilewright.targets.machine import Machine
from tilewright.tuner.measure import timing
from tilewright.tuner.measure.device import LinkedKernel

Timer = Callable[[int], float]
Replayed = tuple[Network, Mapping[Problem, LinkedKernel]]

_ROUNDS, _MOST_ROUNDS, _SECONDS = 5, 40, 0.3
_SHORT = 0.02
"""A shorter call may still be slowed by what another network left in the caches."""
_PATTERN = 4099

_timers: dict[object, Timer] = {}
_scratch = lasting(0)


def build(problem: Problem, machine: Machine, config: Config) -> LinkedKernel:
    """A network's kernel, through the cache in which building the network will look for it."""
    module = Composer(problem, machine, compiler.schedule).build(problem, config)
    return LinkedKernel(module, link(module).code)


def replay(networks: Sequence[Replayed], machine: Machine) -> list[Any]:
    """For each network, the seconds of each step [round, step]. They take turns in each round."""
    global _scratch
    if (size := max(network.shared_bytes for network, _ in networks)) > _scratch.size:
        _timers.clear()
        (_scratch := lasting(2 * size))[:] = 0
    steps = [_steps(*each) for each in networks]
    for key in _timers.keys() - {key for each in steps for key in each}:
        del _timers[key]
    for key, (step, binary) in ((k, v) for each in steps for k, v in each.items()):
        if key not in _timers:
            places = {n: at.offset for n, at in step.places if at.base == SHARED}
            given = {name: address(_scratch) + int(str(at)) for name, at in places.items()}
            _timers[key] = _timer(binary, machine, step.problem, given)
    runs = [[_timers[key] for key in each] for each in steps]
    is_short = max(sum(timer(1) for timer in run) for run in runs) < _SHORT
    seconds, start = [list[list[float]]() for _ in runs], time.perf_counter()
    for turn in range(_MOST_ROUNDS):
        if turn >= _ROUNDS and time.perf_counter() - start > _SECONDS:
            break
        for run, found in [*zip(runs, seconds, strict=True)][:: -1 if turn % 2 else 1]:
            found.append([[timer(1) for timer in run] for _ in range(1 + is_short)][-1])
    return [np.array(each) for each in seconds]


def final(
    binaries: Sequence[LinkedKernel], machine: Machine, point: Mapping[str, int], effort: float
) -> list[timing.Timing]:
    """A careful timing of compiled networks at these sizes. The first is the baseline."""
    _timers.clear()
    timers = (_timer(b, machine, b.module.problem.at(point), {}, point) for b in binaries)
    return timing.time_finalists([*map(_Whole, timers)], False, effort)


class _Whole:
    def __init__(self, timer: Timer) -> None:
        self._timer = timer
        self.run()

    def run(self) -> None:
        self._timer(1)

    def time(self, calls: int, cold: bool) -> float:
        return self._timer(calls) / calls


def _steps(
    network: Network, binaries: Mapping[Problem, LinkedKernel]
) -> dict[object, tuple[Step, LinkedKernel]]:
    """Those of a call, each under all that its timer depends on."""
    found: dict[object, tuple[Step, LinkedKernel]] = {}
    seen = Counter[Problem]()
    for step in (step for step in network.steps if not step.constant):
        seen[step.problem] += 1
        binary, places = (
            binaries[step.problem],
            tuple(p for p in step.places if p[1].base == SHARED),
        )
        found[step.problem, binary.module.config, places, seen[step.problem]] = step, binary
    return found


def _timer(
    binary: LinkedKernel,
    machine: Machine,
    problem: Problem,
    given: Mapping[str, int],
    point: Mapping[str, int] | None = None,
) -> Timer:
    specs = {**problem.inputs, **problem.outputs}
    made_up = {
        n: address(_filled(s, n in problem.outputs)) for n, s in specs.items() if n not in given
    }
    executable = Executable(
        replace(binary.module, code=binary.linked), machine.threads, linked=True
    )
    return executable.raw_timer(made_up | dict(given), at=point)


@cache
def _filled(spec: TensorSpec, is_written: bool) -> Array:
    """Made-up values: small random numbers or, for wide integers, which index and count, ones."""
    rng, memory = np.random.default_rng(0), lasting(spec.nbytes)
    values: Array = rng.normal(0, 0.05, _PATTERN)
    if spec.type.is_integer:
        values = np.ones(_PATTERN) if spec.type.bits > 8 else rng.integers(0, 8, _PATTERN)
    memory[:] = np.resize(values.astype(spec.dtype).view(np.uint8), spec.nbytes)
    return memory
