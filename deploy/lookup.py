"""Looking up the best known config for a problem. A query never tunes, compiles or writes."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import zip_longest
from typing import Literal

from tilewright.deploy.database.records import (
    FilePath,
    Objective,
    Records,
    Task,
    Trial,
    identity,
    in_order,
    staleness,
)
from tilewright.problems import Problem, parse
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.network import Network
from tilewright.runtime.config import Config
from tilewright.runtime.portable import misses
from tilewright.schedules.composite.network import space as network_space
from tilewright.schedules.registry import for_target, spaces_for
from tilewright.schedules.space import Space
from tilewright.targets import host
from tilewright.targets.machine import Machine
from tilewright.targets.target import Target


@dataclass(frozen=True)
class Match:
    """The answer for the problem whose key is `problem`.

    An `exact` config was measured for this problem on this machine, in `seconds`. A `nearest` one
    is legal here but unmeasured: it comes from the record of problem `source` on `machine`.
    `reason` says why the match is not exact. The record was timed under `objective`. If none was
    asked for, `rivals` are the other objectives, under which another config won.
    """

    problem: str
    kind: Literal["exact", "nearest", "none"]
    config: Config | None = None
    seconds: float | None = None
    machine: Machine | None = None
    source: str | None = None
    reason: str = ""
    objective: Objective | None = None
    rivals: tuple[Objective, ...] = ()


def query(
    db: FilePath,
    problem: Problem | str,
    *,
    target: str = "host",
    machine: Machine | str | None = None,
    threads: int | None = None,
    strict: bool = False,
    objective: Objective | str | None = None,
) -> Match:
    """Look up a problem for this host, or for the processor model named by `machine`.

    If `strict`, whatever is not exact is `none`. Only a record of `objective`, such as `cold` or
    `warm x4`, is exact; by default, the one that was tuned last answers.
    """
    problem, objective = parse(problem), _asked(objective)
    with Records(db) as records:
        wanted = _wanted(records, target, machine, threads)
        problem = for_target(problem, wanted.target)
        match = _exact(records, problem, wanted, objective)
        if match and (match.kind == "exact" or not strict):
            return match
        if isinstance(problem, Network):
            return Match(problem.key, "none", reason=match.reason if match else "not tuned")
        misses.note(problem.text)
        reason = _why_not(records, problem, wanted, objective)
        match = None if strict else _nearest(records, problem, wanted)
        return replace(match or Match(problem.key, "none"), reason=reason)


def tuned(db: FilePath, problem: Problem, machine: Machine, objective: str | None = None) -> Match:
    """What to compile: an exact match, or for a graph, whatever records its kernels have."""
    strict = not isinstance(problem, Network)
    match = query(db, problem, machine=machine, strict=strict, objective=objective)
    warn_of_rivals(match)
    return match


def warn_of_rivals(match: Match) -> None:
    if match.rivals:
        taken = f"'{match.objective}'" if match.objective else "each kernel's"
        others = " or ".join(f"'{objective}'" for objective in match.rivals)
        warnings.warn(
            f"{match.problem}: took the winner of the objective tuned last, {taken}, not that of "
            f"{others}; name an objective to choose",
            stacklevel=3,
        )


def _asked(objective: Objective | str | None) -> Objective | None:
    return None if objective is None else Objective.named(objective)


def winners(
    db: FilePath,
    problem: Problem | str,
    target: Target,
    threads: int | None = None,
    objective: str | None = None,
) -> list[Match]:
    """The exact match of every machine that has one for the target, the most threads first."""
    problem = for_target(parse(problem), target)
    with Records(db) as records:
        keys = (p.key for p in (problem.kernels if isinstance(problem, Network) else [problem]))
        machines = dict.fromkeys(t.machine for key in keys for t in records.tasks(key).values())
        matches = (
            _exact(records, problem, machine, _asked(objective))
            for machine in sorted(machines, key=lambda machine: (-machine.threads, machine.model))
            if machine.target == target and threads in (None, machine.threads)
        )
        return [match for match in matches if match]


def best_trial(records: Records, number: int, task: Task, spaces: Sequence[Space]) -> Trial | None:
    """The best of a task's trials that is still current."""
    for trial in records.ranking(number):
        if not (why := staleness(task, trial, spaces)):
            return trial
        if why.startswith(("unknown knob", "not a legal")):
            records.skip(task.problem, why)
    return None


def adapt(config: Config, source: Space, space: Space) -> Config:
    """A legal config that follows one from another space of the same schedule.

    What tuning changed is kept. What it left at the default takes the new problem's default.
    """
    if source.problem.key == space.problem.key and source.machine.threads == space.machine.threads:
        return space.nearest(config)
    usual = _default(type(source), source.problem, source.machine)
    changed = {name: value for name, value in config.items() if usual.get(name) != value}
    return space.nearest({**_default(type(space), space.problem, space.machine), **changed})


@lru_cache(maxsize=1024)
def _default(kind: type[Space], problem: Problem, machine: Machine) -> Config:
    return kind(problem, machine).default()


def distance(problem: Problem, machine: Machine, task: Task) -> float:
    """About how many doublings lie between a problem and a task; infinite if they are unlike."""
    other, there = problem_of(task), task.machine
    if other is None or _kind(problem, machine) != _kind(other, there):
        return math.inf
    total = 2 * abs(math.log2(machine.threads / there.threads))
    total += (machine.model != there.model) + (machine.target != there.target)
    total += (problem.attributes != other.attributes) / 2
    ours, theirs = {**problem.inputs, **problem.outputs}, {**other.inputs, **other.outputs}
    for name in ours.keys() & theirs.keys():
        if not name.startswith(("post_op", "bia")) and not name.endswith(("scales", "points")):
            sizes = zip_longest(ours[name].shape[::-1], theirs[name].shape[::-1], fillvalue=1)
            total += sum(abs(math.log2((a or 1) / (b or 1))) for a, b in sizes) / 2
            total += (ours[name].order != theirs[name].order) / 2
    return total


def problem_of(task: Task) -> Problem | None:
    """None if this release or this machine cannot take it."""
    return _parsed(task.problem)


@lru_cache(maxsize=16384)
def _parsed(key: str) -> Problem | None:
    try:
        return parse(key)
    except InputError:
        return None


def _kind(problem: Problem, machine: Machine) -> tuple[object, ...]:
    operands = [spec.type for spec in problem.inputs.values()][: 2 if problem.operations else 1]
    return problem.driver, operands, machine.target.architecture, machine.target.vector_bits


def _wanted(
    records: Records, target: str, machine: Machine | str | None, threads: int | None
) -> Machine:
    if isinstance(machine, Machine):
        return machine
    here = host.resolve(target, threads, runnable=False)
    if machine is None or machine == here.model:
        return here
    known = (
        known
        for known in records.machines()
        if known.model == machine
        and (target == "host" or known.target == here.target)
        and threads in (None, known.threads)
    )
    return next(known, replace(here, model=machine))


def spaces_or_none(problem: Problem, machine: Machine) -> list[Space]:
    try:
        return spaces_for(problem, machine)
    except UnsupportedError:
        return []


def _exact(
    records: Records, problem: Problem, machine: Machine, objective: Objective | None
) -> Match | None:
    if isinstance(problem, Network):
        return _of_kernels(records, problem, machine, objective)
    key, spaces = problem.key, spaces_or_none(problem, machine)
    found = [
        (trial, task)
        for number, task in records.tasks(key).items()
        if identity(task.machine) == identity(machine)
        and objective in (None, task.objective)
        and (trial := best_trial(records, number, task, spaces))
    ]
    if not found:
        return None
    trial, task = max(found, key=lambda pair: pair[0].measured)
    rivals = tuple(other.objective for winner, other in found if winner.config != trial.config)
    config = in_order(trial.config, spaces)
    return Match(key, "exact", config, trial.seconds, task.machine, key, "", task.objective, rivals)


def _of_kernels(
    records: Records, network: Network, machine: Machine, objective: Objective | None
) -> Match | None:
    """Exact if every kernel has a record, and then with the sum of their times."""
    matches = {kernel: _exact(records, kernel, machine, objective) for kernel in network.kernels}
    configs = {kernel: match.config for kernel, match in matches.items() if match and match.config}
    config = network_space.NetworkSpace(network, machine).joined(configs)
    taken = {match.objective for match in matches.values() if match}
    rivals = dict.fromkeys(rival for match in matches.values() if match for rival in match.rivals)
    common = taken.pop() if len(taken) == 1 else None
    partial = Match(network.key, "nearest", config, None, machine, None, "", common, tuple(rivals))
    for kernel in (missing := [kernel for kernel in matches if kernel not in configs]):
        misses.note(kernel.text)
    if missing:
        reason = f"{len(missing)} of its {len(matches)} kernels are not tuned"
        return replace(partial, reason=reason) if configs else None
    times = ((match and match.seconds) or 0 for match in matches.values())
    seconds = sum(time * count for time, count in zip(times, network.kernels.values(), strict=True))
    return replace(partial, kind="exact", seconds=seconds, source=network.key)


def _why_not(
    records: Records, problem: Problem, machine: Machine, objective: Objective | None
) -> str:
    tasks = records.tasks(problem.key)
    here = {n: task for n, task in tasks.items() if identity(task.machine) == identity(machine)}
    for number, task in here.items():
        if objective in (None, task.objective):
            for trial in records.ranking(number):
                why = staleness(task, trial, spaces_or_none(problem, machine))
                return f"its record is stale: {why}"
            return "none of its trials worked"
    if others := sorted({str(task.objective) for task in here.values()}):
        return f"it was tuned only for another objective: {', '.join(others)}"
    return "it was tuned only for another machine, target or thread count" if tasks else "not tuned"


def _nearest(records: Records, problem: Problem, machine: Machine) -> Match | None:
    for task, config in suggestions(records, problem, machine):
        return Match(
            problem.key,
            "nearest",
            config,
            None,
            task.machine,
            task.problem,
            objective=task.objective,
        )
    return None


def suggestions(
    records: Records, problem: Problem, machine: Machine
) -> Iterator[tuple[Task, Config]]:
    """The winner of each like task, made legal for the problem, from the closest task outwards."""
    spaces = {space.name: space for space in spaces_or_none(problem, machine)}
    tasks = records.tasks(driver=problem.key.partition(" ")[0])
    distances = {number: distance(problem, machine, task) for number, task in tasks.items()}
    for number in sorted(tasks, key=lambda number: (distances[number], -number)):
        task = tasks[number]
        if math.isinf(distances[number]) or (other := problem_of(task)) is None:
            return
        sources = {space.name: space for space in spaces_or_none(other, task.machine)}
        for trial in records.ranking(number):
            name = str(trial.config["schedule"])
            if (
                name in spaces
                and name in sources
                and set(trial.config) == {"schedule", *spaces[name].knobs}
            ):
                yield task, adapt(trial.config, sources[name], spaces[name])
                break
