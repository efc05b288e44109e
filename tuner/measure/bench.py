"""Measuring one kernel: its speed, and what it costs to make and to keep."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.deploy.database.records import Roof
from tilewright.problems import Problem, sizes
from tilewright.problems.errors import TilewrightError
from tilewright.problems.samples import Point
from tilewright.runtime.config import Config
from tilewright.targets.machine import Machine
from tilewright.tuner.measure import roofline
from tilewright.tuner.measure.measurer import BUILD_SECONDS, JOBS, Setup
from tilewright.tuner.measure.pool import Failure, Pool, RemoteCall

_EFFORT = 5


@dataclass(frozen=True)
class Measurement:
    """`creation_seconds` is compiling and linking; `scratch_bytes` counts every thread's."""

    instructions: str
    seconds: float
    spread: float
    error: float
    share: float | None
    limit: str
    creation_seconds: float
    code_bytes: int
    packed_bytes: int
    scratch_bytes: int


def measure(
    pool: Pool,
    setup: Setup,
    problem: Problem,
    machine: Machine,
    config: Config,
    points: Sequence[Point] = ({},),
) -> Iterator[Measurement]:
    """Build, then check and time at each of the points. Raises if the kernel is wrong."""

    def result_of(call: RemoteCall) -> Any:
        if isinstance(result := pool.call(call), Failure):
            raise TilewrightError(f"{problem} with {config}: {result.status}: {result.reason}")
        return result

    built, creation = result_of(
        RemoteCall(f"{JOBS}:creation", (problem, machine, config), BUILD_SECONDS)
    )
    for point in points:
        binary = built.near(point)
        module, near, objective = binary.module, binary.module.problem, setup.objective
        error = result_of(setup.call("check", near, binary, machine))
        [timing] = result_of(setup.call("final", near, [binary], machine, objective, _EFFORT))
        arguments = near, machine, objective, module.instructions
        roof: Roof = result_of(setup.call("roof", near, *arguments))
        threads = max((region.threads for region in module.run.regions), default=0)
        share, limit = roofline.share(near, roof, timing.seconds) or (None, "")
        yield Measurement(
            module.instructions,
            timing.seconds,
            timing.spread,
            error,
            share,
            limit,
            creation,
            len(module.code),
            module.packed_bytes,
            sizes.evaluated(module.run.shared_bytes + threads * module.run.own_bytes, point),
        )
