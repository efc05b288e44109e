"""A machine's workers, which turn configs into trials: all build at once, then one times alone."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tilewright.deploy.database.records import Objective, Roof, Trial
from tilewright.deploy.ranges import range_space
from tilewright.problems import Problem, ranges
from tilewright.problems.errors import InputError
from tilewright.problems.samples import Part, Point
from tilewright.runtime.config import Config
from tilewright.schedules.registry import space_of
from tilewright.targets import affinity, host
from tilewright.targets.machine import Machine
from tilewright.tuner.measure.crossing import moved
from tilewright.tuner.measure.device import LinkedKernel
from tilewright.tuner.measure.pool import Failure, Pool, RemoteCall
from tilewright.tuner.measure.roofline import footprint
from tilewright.tuner.measure.timing import Timing
from tilewright.tuner.model.correction import Features

JOBS = f"{__package__}.jobs"
BUILD_SECONDS = 120

_DESCRIBE = "tilewright.tuner.model.describe:describe"
_MOST_WORKERS = 32
"""Trials are timed one at a time, so more would only wait for that."""
_KEPT_BINARIES = 1024
_DISTURBED = 1.2
_PAUSES = (0, 0.3, 1)
_CROSSING_EFFORT = 0.5


@dataclass(frozen=True)
class Setup:
    """Where and how to time, in the user's terms. Each host resolves it for itself.

    `build` names the function that workers compile with, and `timeout` is the seconds that a small
    kernel's trial may take.
    """

    target: str = "host"
    threads: int | None = None
    objective: Objective = field(default_factory=Objective)
    cores: tuple[int, ...] = ()
    build: str = f"{JOBS}:build"
    timeout: float = 30

    def machine(self) -> Machine:
        allowed, instances = affinity.cpus(), self.objective.instances
        if foreign := set(self.cores) - allowed:
            raise InputError(f"core {min(foreign)} is not among this process's: {sorted(allowed)}")
        machine = host.resolve(self.target, self.threads)
        if instances == 1 and (self.threads or not self.cores or machine.target.backend.on_device):
            return machine
        if machine.target.backend.on_device:
            raise InputError("several instances can be timed only on a CPU")
        cores = len(self.cores) or host.default_threads()
        threads = self.threads or max(1, cores // instances)
        if threads * instances > cores:
            raise InputError(f"{instances} instances of {threads} threads exceed the {cores} cores")
        return replace(machine, threads=threads)

    def workers(self) -> int:
        return min(len(self.cores) or host.default_threads(), _MOST_WORKERS, host.most_builders())

    def call(
        self, function: str, problem: Problem, *arguments: object, kernels: int = 1
    ) -> RemoteCall:
        """A job, with time enough for a slow core to compute the reference and run the kernels."""
        seconds = self.timeout + ranges.sampled(problem).operations / 2e9 + footprint(problem) / 2e7
        seconds *= 1 + len(ranges.other_points(problem))
        return RemoteCall(f"{JOBS}:{function}", arguments, kernels * seconds)


@dataclass(frozen=True)
class Batch:
    """Configs of one problem to try beside a baseline; the first that works, if there is none.

    `to_beat` is the best speedup so far. A `final` batch is timed together, and with care: again,
    if its first config takes much longer than the `usual_seconds` that it has been seen to take.
    A batch of a range has one config: its parts, to be joined. One with a `survey` has none: it
    asks for the features of those configs.
    """

    problem: Problem
    configs: tuple[Config, ...]
    baseline: Config | None = None
    to_beat: float = 1.0
    final: bool = False
    usual_seconds: float = math.inf
    survey: tuple[Config, ...] = ()


class Measurer:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.machine = setup, setup.machine()
        self.pool = Pool(setup.workers(), setup.cores)
        self._binaries: dict[tuple[Problem, Config], LinkedKernel] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.pool.close()

    def run(self, batch: Batch) -> Iterator[tuple[Trial, Roof | None]]:
        """Each trial as it ends. The winner, and a first baseline, come with their roof."""
        problem, baseline = batch.problem, batch.baseline
        if batch.survey:
            return
        if ranges.is_whole(problem):
            yield self._joined(problem, *batch.configs), None
            return
        built = self._build(problem, [*filter(None, [baseline]), *batch.configs])
        for config, result in built.items():
            if isinstance(result, Failure):
                yield self._failed(problem, config, result), None
        binaries = {
            config: each for config, each in built.items() if isinstance(each, LinkedKernel)
        }
        if baseline is not None and baseline not in binaries:
            return
        if batch.final:
            yield from self._final(batch, list(binaries.values()))
            return
        beside = None if baseline is None else binaries.pop(baseline)
        for binary in binaries.values():
            arguments = binary, beside, self.machine, self.setup.objective, batch.to_beat
            result = self.pool.call(self.setup.call("trial", problem, *arguments))
            if isinstance(result, Failure):
                yield self._failed(problem, binary.module.config, result), None
            else:
                yield self._passed(binary, *result), None if beside else self._roof(binary)
                beside = beside or binary

    def describe(self, batch: Batch) -> list[Features | None]:
        """Those of the configs in its survey. If describing fails, only a trial can tell why."""
        jobs = ((batch.problem, self.machine, c, self.setup.objective) for c in batch.survey)
        found = dict(self.pool.map(RemoteCall(_DESCRIBE, job, self.setup.timeout) for job in jobs))
        return [None if isinstance(found[i], Failure) else found[i] for i in sorted(found)]

    def _joined(self, whole: Problem, config: Config) -> Trial:
        """Move the boundaries to where neighbours cross, and check each part through the whole."""
        space = range_space(whole, self.machine)
        parts = space.parted(config)

        def speedup(point: Point, *rivals: tuple[Part, Config]) -> float:
            built = [self._build(whole.near(part.at), [own])[own] for part, own in rivals]
            pair = [each.near(point) for each in built if isinstance(each, LinkedKernel)]
            if len(pair) < 2:
                return 1
            arguments = pair, self.machine, self.setup.objective, _CROSSING_EFFORT
            timings = self.pool.call(self.setup.call("final", whole.near(point), *arguments))
            return 1 if isinstance(timings, Failure) else float(timings[1].speedup)

        if not self.machine.target.backend.on_device:  # There, times rise in steps: see waves.py.
            config = space.listed(moved(whole, parts, speedup))
        call = RemoteCall(
            self.setup.build, (whole, self.machine, config), BUILD_SECONDS * len(parts)
        )
        if isinstance(binary := self.pool.call(call), Failure):
            return self._failed(whole, config, binary)
        errors = []
        for near in dict.fromkeys(whole.near(part.at) for part, _ in parts):
            arguments = binary.near(near.sample_point), self.machine
            error = self.pool.call(self.setup.call("check", near, *arguments))
            if isinstance(error, Failure):
                return self._failed(whole, config, error)
            errors.append(float(f"{error:.2g}"))
        instructions = binary.module.instructions
        return self._trial(
            whole, config, instructions=instructions, error=max(errors), confirmed=True
        )

    def _build(
        self, problem: Problem, configs: Sequence[Config]
    ) -> dict[Config, LinkedKernel | Failure]:
        kept = self._binaries
        built: dict[Config, Any] = {config: kept.pop((problem, config), None) for config in configs}
        missing = [config for config, binary in built.items() if binary is None]
        calls = [
            RemoteCall(self.setup.build, (problem, self.machine, c), BUILD_SECONDS) for c in missing
        ]
        for position, result in self.pool.map(
            [self.setup.call("prepare", problem, problem, self.machine), *calls]
        ):
            if position:
                built[missing[position - 1]] = result
        kept |= {(problem, c): each for c, each in built.items() if isinstance(each, LinkedKernel)}
        while len(kept) > _KEPT_BINARIES:
            del kept[next(iter(kept))]
        return built

    def _final(
        self, batch: Batch, binaries: list[LinkedKernel]
    ) -> Iterator[tuple[Trial, Roof | None]]:
        """The first is the baseline. Each is checked once more, alone, to know whom to blame."""
        problem, errors = batch.problem, {}
        for binary in binaries:
            result = self.pool.call(self.setup.call("check", problem, binary, self.machine))
            if not isinstance(result, Failure):
                errors[binary] = result
                continue
            yield self._failed(problem, binary.module.config, result), None
            if binary is binaries[0]:
                return
        timings = self._calm_timings(batch, list(errors))
        if isinstance(timings, Failure):  # One of them fails only at times, so none may win.
            for binary in list(errors)[1:] or errors:
                yield self._failed(problem, binary.module.config, timings), None
            return
        fastest = min(timings, key=lambda timing: timing.seconds)
        for (binary, error), timing in zip(errors.items(), timings, strict=True):
            trial = replace(self._passed(binary, error, timing), confirmed=True)
            yield trial, self._roof(binary) if timing is fastest else None

    def _calm_timings(self, batch: Batch, binaries: list[LinkedKernel]) -> list[Timing] | Failure:
        """A neighbour that takes a core slows every sample alike, yet favours fewer threads."""
        arguments = binaries, self.machine, self.setup.objective
        call = self.setup.call("final", batch.problem, *arguments, kernels=len(binaries))
        attempts: list[list[Timing]] = []
        for pause in _PAUSES:
            time.sleep(pause)
            if isinstance(timings := self.pool.call(call), Failure):
                return timings
            attempts.append(timings)
            if timings[0].seconds < _DISTURBED * batch.usual_seconds:
                break
        return min(attempts, key=lambda timings: timings[0].seconds)

    def _roof(self, binary: LinkedKernel) -> Roof | None:
        problem, instructions = binary.module.problem, binary.module.instructions
        arguments = problem, self.machine, self.setup.objective, instructions
        roof = self.pool.call(self.setup.call("roof", problem, *arguments))
        return roof if isinstance(roof, Roof) else None

    def _trial(self, problem: Problem, config: Config, **fields: Any) -> Trial:
        version = space_of(problem, self.machine, config).version_of(config)
        return Trial(config, version, measured=round(time.time(), 3), **fields)

    def _failed(self, problem: Problem, config: Config, failure: Failure) -> Trial:
        status = "failed" if failure.status == "unsupported" else failure.status
        return self._trial(problem, config, status=status, reason=failure.reason)

    def _passed(self, binary: LinkedKernel, error: float, timing: Timing) -> Trial:
        return self._trial(
            binary.module.problem,
            binary.module.config,
            instructions=binary.module.instructions,
            seconds=float(f"{timing.seconds:.5g}"),
            speedup=float(f"{timing.speedup:.5g}"),
            spread=float(f"{timing.spread:.2g}"),
            error=float(f"{error:.2g}"),
        )
