"""What workers do: build, check and time. A worker keeps its latest cases for the next calls."""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

from tilewright.deploy.database.records import Objective, Roof
from tilewright.problems import Problem, ranges
from tilewright.problems.errors import TilewrightError
from tilewright.problems.samples import Point, parts_of
from tilewright.runtime.config import Config
from tilewright.schedules import compiler
from tilewright.schedules.registry import spaces_for
from tilewright.targets.machine import Machine
from tilewright.tuner.check.case import Case
from tilewright.tuner.check.errors import WrongResultError
from tilewright.tuner.measure import timing
from tilewright.tuner.measure.context import ContextRunner
from tilewright.tuner.measure.device import Device, LinkedKernel, Runner, device_for
from tilewright.tuner.measure.instances import MultiInstanceRunner
from tilewright.tuner.measure.roofline import footprint
from tilewright.tuner.measure.timing import Timing

_CASE_BYTES = 512 << 20

_cases: dict[Problem, Case] = {}
_device = lru_cache(device_for)


def build(problem: Problem, machine: Machine, config: Config) -> LinkedKernel:
    module = compiler.build(problem, machine, config)
    try:
        return _device(machine).link(module)
    except TilewrightError as error:  # No compiler, or no room: it would fail every candidate.
        raise OSError(str(error)) from None


def prepare(problem: Problem, machine: Machine) -> None:
    """Compute the reference, while other workers build."""
    _case(problem, machine)


def check(binary: LinkedKernel, machine: Machine) -> float:
    """The error of a kernel's result."""
    return _checked(binary, machine, Objective())[1]


def trial(
    binary: LinkedKernel,
    baseline: LinkedKernel | None,
    machine: Machine,
    objective: Objective,
    to_beat: float,
) -> tuple[float, Timing]:
    """The error and a quick timing of a candidate."""
    runner, error = _checked(binary, machine, objective)
    if baseline is None:
        return error, timing.time_finalists([runner], objective.cold_cache, effort=0.5)[0]
    beside = _baseline(baseline, machine, objective)
    return error, timing.time_candidate(runner, beside, to_beat, objective.cold_cache)


def final(
    binaries: Sequence[LinkedKernel], machine: Machine, objective: Objective, effort: float = 1
) -> list[Timing]:
    runners = [_load(binary, machine, objective) for binary in binaries]
    with _device(machine).steady(runners):
        on_device = machine.target.backend.on_device
        return timing.time_finalists(runners, objective.cold_cache, effort, throttles=on_device)


def roof(problem: Problem, machine: Machine, objective: Objective, instructions: str) -> Roof:
    device: Device = _device(machine)
    size = 1 << 40 if objective.cold_cache else footprint(problem)
    return Roof(device.peak(instructions) if problem.operations else 0, device.bandwidth(size))


def check_guarded(problem: Problem, machine: Machine, extra_configs: int, seed: int) -> float:
    """The worst error of the default config and some random ones, on guarded buffers."""
    spaces, rng = spaces_for(problem, machine), random.Random(f"{seed} {problem}")
    sampled = (spaces[i % len(spaces)].sample(rng) for i in range(extra_configs))
    guarded = lru_cache(maxsize=1)(lambda near: Case(near, seed, guarded=True))
    errors = []
    for config in dict.fromkeys([spaces[0].default(), *sampled]):
        print(f"with {config}", flush=True)  # A worker's last line is quoted if it dies.
        try:
            binary = build(problem, machine, config)
            for point in _checked_points(problem, machine):
                case = guarded(problem.near(point))
                with _noting(point):
                    errors.append(case.check(_device(machine).load(binary.near(point), case).run))
        except Exception as error:
            error.add_note(f"with {config}")
            raise
    return max(errors)


def _checked_points(problem: Problem, machine: Machine) -> list[Point]:
    """Each part's sample point and those around it. A fixed problem has just the empty point."""
    parts = [problem]
    if ranges.is_whole(problem):
        parts = [problem.near(p.at) for p in parts_of(problem, machine.target.backend.on_device)]
    points = [at for part in parts for at in (part.sample_point, *ranges.other_points(part))]
    return [at for i, at in enumerate(points) if at not in points[:i]]


def creation(problem: Problem, machine: Machine, config: Config) -> tuple[LinkedKernel, float]:
    """A binary, and the seconds that it took to build."""
    start = time.perf_counter()
    return build(problem, machine, config), time.perf_counter() - start


def _case(problem: Problem, machine: Machine) -> Case:
    case = _cases.pop(problem, None)
    while _cases and sum(kept.nbytes for kept in _cases.values()) > _CASE_BYTES:
        del _cases[next(iter(_cases))]  # First, so that two large cases never stand side by side.
    _cases[problem] = case or machine.target.backend.case(problem)
    return _cases[problem]


def _load(binary: LinkedKernel, machine: Machine, objective: Objective) -> Runner:
    case = _case(binary.module.problem, machine)
    if objective.in_context:
        return ContextRunner(machine, binary, case, objective.footprint)
    cases = [case, *(case.replica() for _ in range(objective.instances - 1))]
    runners = [_device(machine).load(binary, each) for each in cases]
    return MultiInstanceRunner(runners) if len(runners) > 1 else runners[0]


_baseline = lru_cache(maxsize=1)(_load)


def _checked(binary: LinkedKernel, machine: Machine, objective: Objective) -> tuple[Runner, float]:
    """A kernel with ranges is checked at other sizes too. The error is that at its sample point."""
    for point in ranges.other_points(binary.module.problem):
        case = _case(binary.near(point).module.problem, machine)
        with _noting(point):
            case.check(_device(machine).load(binary.near(point), case).run)
    runner = _load(binary, machine, objective)
    return runner, _case(binary.module.problem, machine).check(runner.run)


@contextmanager
def _noting(point: Point) -> Iterator[None]:
    try:
        yield
    except WrongResultError as error:
        where = f"at {ranges.point_text(point)}: " * bool(point)
        raise WrongResultError(f"{where}{error}") from None
