"""`tilewright.tune`: its arguments, checked and handed to a session."""

import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from tilewright.deploy.database.records import FilePath, Objective
from tilewright.problems import Problem, parse
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.model import Model, problem_in
from tilewright.problems.network import Network
from tilewright.schedules.registry import for_target, spaces_for
from tilewright.targets.backend import backend_of
from tilewright.tuner.measure.measurer import Setup
from tilewright.tuner.network.session import footprint, run_in_context
from tilewright.tuner.search.sample_points import planned
from tilewright.tuner.search.tasks import Budget, Result
from tilewright.tuner.session import Session


def tune(
    problems: Problem | str | Model | Iterable[Problem | str | Model] | Mapping[Any, float],
    db: FilePath = "tuning.db",
    *,
    target: str = "host",
    threads: int | None = None,
    trials: int | None = None,
    time: float | None = None,
    cold_cache: bool = False,
    instances: int = 1,
    cores: Iterable[int] = (),
    cluster: object = None,
    seed: int = 0,
    progress: bool = True,
) -> list[Result]:
    """Search for the fastest config of each problem, storing every trial in `db` as it ends.

    A repeated problem weighs more; a mapping gives the weights outright. `trials` is for each
    problem and counts those already stored, and `time` is seconds for all. `cluster` is a Dask
    scheduler's address or a client; there is then a result for each kind of machine.
    A range is tuned in parts, with `trials` for each. Fixed problems that fall in it are its calls:
    they weigh its parts, and are not tuned themselves.
    Models and graphs that are given alone are tuned in context on a CPU, and confirmed as wholes.
    The results are those of their kernels, and `query` gives the whole's.
    """
    _require("trials", trials, Integral, 0)
    _require("time", time, Real, 0)
    _require("instances", instances, Integral, 1)
    given, objective = _weights(problems, target), Objective(bool(cold_cache), instances)
    weights, plans = planned(given, target)
    networks = [each for each in given if isinstance(each, Network)]
    is_plain = objective == Objective() and not backend_of(target).on_device
    if is_plain and networks and len(networks) == len(given):
        objective = Objective(in_context=True, footprint=max(map(footprint, networks)))
    setup = Setup(target, threads, objective, tuple(sorted({*cores})))
    session = Session(weights, db, setup, Budget.of(trials, time), seed, progress, plans=plans)
    if cluster is not None:
        from tilewright.tuner.cluster import run_on_cluster

        return run_on_cluster(session, cluster)
    machine = setup.machine()
    for problem in weights:
        try:
            spaces_for(problem, machine)
        except UnsupportedError as reason:
            raise UnsupportedError(f"{problem}: {reason}") from None
    return run_in_context(session, given) if objective.in_context else session.run_here()


def _weights(problems: object, target: str) -> dict[Problem, float]:
    """The weight of each key, as the problem that the key parses to."""
    if isinstance(problems, Problem | str | Model):
        problems = [problems]
    if not isinstance(problems, Iterable):
        raise InputError(f"expected problems or their texts, not {type(problems).__name__}")
    weights: dict[Problem, float] = {}
    pairs = problems.items() if isinstance(problems, Mapping) else ((p, 1) for p in problems)
    for given, weight in pairs:
        _require(f"the weight of {given}", weight, Real, 0)
        problem = for_target(problem_in(given), target)
        problem = problem if isinstance(problem, Network) else parse(problem.key)
        weights[problem] = weights.get(problem, 0) + weight
    return weights


def _require(name: str, value: float | None, kind: type, least: int) -> None:
    if value is not None and not (isinstance(value, kind) and least <= value < math.inf):
        what = "a whole number" if kind is Integral else "a number"
        raise InputError(f"{name} is {value!r}; use {what} from {least} up")
