"""The coordinator's side of timing one network, whose configs it builds and compares in workers."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean
from typing import Any

from tilewright.deploy import networks
from tilewright.deploy.database.records import Trial
from tilewright.problems.network import Network
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.schedules.composite.network.space import NetworkSpace
from tilewright.schedules.registry import default_config
from tilewright.targets.machine import Machine
from tilewright.tuner.measure.device import LinkedKernel
from tilewright.tuner.measure.measurer import BUILD_SECONDS, JOBS, Setup
from tilewright.tuner.measure.pool import Failure, Pool, RemoteCall

_JOBS = f"{__package__}.jobs"
BUILD = f"{_JOBS}:build"
_LOSS = 0.98


@dataclass(frozen=True)
class Variant:
    """Values for a network's own knobs, and the config of each kernel that is not untuned."""

    choices: Mapping[str, int | str]
    kernels: Mapping[Problem, Config]


class NetworkTimer:
    def __init__(self, network: Network, setup: Setup, machine: Machine, pool: Pool) -> None:
        self.network, self.machine, self._setup, self._pool = network, machine, setup, pool
        self.space = NetworkSpace(network, machine)
        self._built: dict[tuple[Problem, Config], LinkedKernel | Failure] = {}
        self._defaults: dict[Problem, Config] = {}

    def default(self, kernel: Problem) -> Config:
        if kernel not in self._defaults:
            self._defaults[kernel] = default_config(kernel, self.machine)
        return self._defaults[kernel]

    def steps(self, variant: Variant) -> list[Problem]:
        """The kernels of a call, in order."""
        return [s.problem for s in self.network.arranged(variant.choices).steps if not s.constant]

    def build(self, wanted: Iterable[tuple[Problem, Config]]) -> dict[Problem, LinkedKernel]:
        """Those of some kernels that do build. The workers share those that are new."""
        pairs = list(wanted)
        missing = [pair for pair in dict.fromkeys(pairs) if pair not in self._built]
        calls = (
            RemoteCall(BUILD, (p, self.machine, c), BUILD_SECONDS * (1 + 9 * bool(p.ranges)))
            for p, c in missing
        )
        self._built |= {missing[position]: result for position, result in self._pool.map(calls)}
        return {p: b for p, c in pairs if isinstance(b := self._built[p, c], LinkedKernel)}

    def binaries(self, variant: Variant) -> dict[Problem, LinkedKernel]:
        kernels = dict.fromkeys(self.steps(variant))
        return self.build((k, variant.kernels.get(k) or self.default(k)) for k in kernels)

    def passes(self, kernel: Problem, config: Config) -> bool:
        """Whether it builds, and agrees with the reference."""
        binary = self.build([(kernel, config)]).get(kernel)
        call = self._setup.call("check", kernel, binary, self.machine)
        return bool(binary) and not isinstance(self._pool.call(call), Failure)

    def replay(self, *variants: Variant) -> list[Any] | None:
        """The seconds of each one's steps [round, step], or None if any of them fails."""
        replayed = [(self.network.arranged(v.choices), self.binaries(v)) for v in variants]
        if any(binaries.keys() != network.kernels.keys() for network, binaries in replayed):
            return None
        result = self._pool.call(self._call("replay", len(variants), replayed, self.machine))
        return None if isinstance(result, Failure) else list(result)

    def config(self, variant: Variant) -> Config:
        tuned = {k: c for k, c in variant.kernels.items() if c != self.default(k)}
        return self.space.joined(tuned, variant.choices)

    def confirmed(self, variants: Sequence[Variant], effort: float) -> list[Trial]:
        """The trials of the untuned network and of these, each compiled as it would ship.

        With ranges, a speedup is the geometric mean of those at the least and at typical sizes,
        unless either is plainly a loss.
        """
        distinct = {self.config(each): each for each in (Variant({}, {}), *variants)}
        calls = []
        for config, variant in distinct.items():
            self.binaries(variant)
            arranged, own = self.network.arranged(config), self.space.of_kernels(config)
            seconds = BUILD_SECONDS * len(arranged.kernels)
            calls.append(RemoteCall(f"{JOBS}:build", (arranged, self.machine, own), seconds))
        built = [result for _, result in sorted(self._pool.map(calls), key=lambda pair: pair[0])]
        binaries = {
            c: b for c, b in zip(distinct, built, strict=True) if isinstance(b, LinkedKernel)
        }
        if self.space.default() not in binaries:
            return []
        typical = self.network.sample_point
        least = {name: min(max(r.low, 1), r.high) for name, r in self.network.ranges.items()}
        timings = []
        for point in [typical, least][: 1 + (least != typical)]:
            arguments = list(binaries.values()), self.machine, point, effort
            if isinstance(
                found := self._pool.call(self._call("final", len(built), *arguments)), Failure
            ):
                return []
            timings.append(found)
        blank = Trial(self.space.default(), 0, confirmed=True, measured=round(time.time(), 3))
        return [
            replace(
                blank,
                config=config,
                version=networks.version_of(self.space, config),
                instructions=binary.module.instructions,
                seconds=float(f"{each[0].seconds:.5g}"),
                speedup=float(f"{_overall([t.speedup for t in each]):.5g}"),
                spread=float(f"{each[0].spread:.2g}"),
            )
            for (config, binary), *each in zip(binaries.items(), *timings, strict=True)
        ]

    def _call(self, function: str, count: int, *arguments: object) -> RemoteCall:
        seconds = self._setup.call(function, self.network, kernels=count).timeout
        return RemoteCall(f"{_JOBS}:{function}", arguments, seconds)


def _overall(speedups: Sequence[float]) -> float:
    return min(speedups) if min(speedups) < _LOSS else geometric_mean(speedups)
