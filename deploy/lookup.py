"""Looking up the best known config for a problem. A query never tunes, compiles or writes."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tilewright.deploy import networks
from tilewright.deploy.database.records import (
    IN_CONTEXT,
    FilePath,
    Objective,
    Records,
    Task,
    Trial,
    identity,
    in_order,
    staleness,
)
from tilewright.deploy.nearest import suggestions
from tilewright.deploy.ranges import PartRecord, RangeRecords, by_objective, range_space, tasks_like
from tilewright.problems import Problem, ranges
from tilewright.problems.model import Model, problem_in
from tilewright.problems.network import Network
from tilewright.problems.samples import Point
from tilewright.runtime.config import Config
from tilewright.runtime.portable import misses
from tilewright.schedules.composite.network import space as network_space
from tilewright.schedules.registry import for_target, spaces_or_none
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

    A range is `exact` if all of its `parts` were measured. A size in a range has the one part that
    serves it, whose trial was timed at the sample point `at`.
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
    parts: tuple[PartRecord, ...] = ()
    at: Point | None = None


def query(
    db: FilePath,
    problem: Problem | str | Model,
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
    problem, objective = problem_in(problem), _asked(objective)
    with Records(db) as records:
        wanted = _wanted(records, target, machine, threads)
        problem = for_target(problem, wanted.target)
        match = _exact(records, problem, wanted, objective)
        if match and (match.kind == "exact" or not strict):
            return match
        if isinstance(problem, Network):
            return Match(problem.key, "none", reason=match.reason if match else "not tuned")
        misses.note(problem.text)
        if ranges.is_whole(problem) and match:
            return Match(problem.key, "none", reason=match.reason)
        if not strict and (match := _in_range(records, problem, wanted, objective)):
            return match
        reason = _why_not(records, problem, wanted, objective)
        match = None if strict else _nearest(records, problem, wanted)
        return replace(match or Match(problem.key, "none"), reason=reason)


def tuned(db: FilePath, problem: Problem, machine: Machine, objective: str | None = None) -> Match:
    """What to compile: an exact match, or whatever records a graph or a range has."""
    strict = not (isinstance(problem, Network) or ranges.is_whole(problem))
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
    points: Sequence[Point] = (),
) -> list[Match]:
    """The exact match of every machine that has one for the target, the most threads first.

    A range that is given `points` has its parts at just those.
    """
    problem = for_target(problem_in(problem), target)
    with Records(db) as records:
        kernels = problem.kernels if isinstance(problem, Network) else [problem]
        found = [task for kernel in kernels for task in _tasks(records, kernel).values()]
        if isinstance(problem, Network):
            found += records.tasks(networks.key_of(problem)).values()
        machines = dict.fromkeys(task.machine for task in found)
        matches = (
            _exact(records, problem, machine, _asked(objective), points)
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


def _tasks(records: Records, problem: Problem) -> dict[int, Task]:
    """Those of a fixed problem, of a part under any names for its sizes, or of all of a range."""
    if not problem.ranges:
        return records.tasks(problem.key)
    return {
        number: task
        for number, task, other in tasks_like(records, problem)
        if not problem.is_part or ranges.is_same_part(problem, other)
    }


def _exact(
    records: Records,
    problem: Problem,
    machine: Machine,
    objective: Objective | None,
    points: Sequence[Point] = (),
) -> Match | None:
    if isinstance(problem, Network):
        whole = _of_network(records, problem, machine, objective)
        return whole or _of_kernels(records, problem, machine, objective)
    key, spaces = problem.key, spaces_or_none(problem, machine)
    if ranges.is_whole(problem):
        return _of_parts(records, problem, machine, objective, points) if spaces else None
    found = [
        (trial, task)
        for number, task in _tasks(records, problem).items()
        if identity(task.machine) == identity(machine)
        and objective in (None, task.objective)
        and (trial := best_trial(records, number, task, spaces))
    ]
    if not found:
        return None
    trial, task = max(found, key=lambda pair: pair[0].measured)
    rivals = tuple(other.objective for winner, other in found if winner.config != trial.config)
    config = in_order(trial.config, spaces)
    match = Match(
        key, "exact", config, trial.seconds, task.machine, key, "", task.objective, rivals
    )
    return replace(match, at=problem.sample_point or None)


def _of_parts(
    records: Records,
    whole: Problem,
    machine: Machine,
    objective: Objective | None,
    points: Sequence[Point] = (),
) -> Match | None:
    """Exact if `tune` joined it or every part has a record, and then with their mean time."""
    here = [t for t in tasks_like(records, whole) if identity(t[1].machine) == identity(machine)]
    space, found = range_space(whole, machine), []
    for taken, tasks in by_objective(here).items():
        if objective in (None, taken):
            known = RangeRecords(whole, machine)
            known.read(records, tasks)
            parts, seconds = known.parts(points)
            config = space.listed([(each.part, each.config) for each in parts])
            times = [each.trial.seconds or 0 for each in parts if each.trial]
            match = Match(whole.key, "nearest", config, None, tasks[0][1].machine, whole.key)
            match = replace(match, objective=taken, parts=tuple(parts))
            if seconds or len(times) == len(parts):
                match = replace(match, kind="exact", seconds=seconds or sum(times) / len(times))
            else:
                reason = f"{len(parts) - len(times)} of its {len(parts)} parts are not tuned"
                match = replace(match, reason=reason)
            found += [(known.latest, match)] * bool(times or seconds)
    if not found:
        return None
    _, match = max(found, key=lambda pair: pair[0])
    rivals = (other.objective for _, other in found if other.config != match.config)
    return replace(match, rivals=tuple(filter(None, rivals)))


def _in_range(
    records: Records, problem: Problem, machine: Machine, objective: Objective | None
) -> Match | None:
    """What a tuned range runs at the sizes of a fixed problem or a part. The narrowest wins."""
    calls = {ranges.whole_of(problem): problem.sample_point} if problem.is_part else {}
    if not problem.ranges:
        tasks = records.tasks(driver=problem.key.partition(" ")[0], ranged=True).values()
        wholes = {ranges.whole_of(p) for task in tasks if (p := task.parsed) and p.ranges}
        calls = {whole: own for whole in wholes if (own := ranges.point_in(whole, problem))}
    for whole in sorted(calls, key=lambda p: ([r.high - r.low for r in p.ranges.values()], p.key)):
        if match := _exact(records, whole, machine, objective):
            each = match.parts[ranges.serving(whole, [p.part for p in match.parts], calls[whole])]
            if each.trial:
                at, source = each.part.at, whole.near(each.part.at).key
                reason = f"its range serves it with the part measured at {ranges.point_text(at)}"
                match = replace(match, problem=problem.key, kind="nearest", config=each.config)
                return replace(
                    match, seconds=None, source=source, reason=reason, parts=(each,), at=at
                )
    return None


def _of_network(
    records: Records, network: Network, machine: Machine, objective: Objective | None
) -> Match | None:
    """What won as a whole, unless its kernels were since tuned for another objective."""
    trial = networks.winner(records, network, machine)
    if not trial or objective not in (None, IN_CONTEXT):
        return None
    for kernel in network.kernels if objective is None else ():
        for number, task in _tasks(records, kernel).items():
            rival = identity(task.machine) == identity(machine) and task.objective != IN_CONTEXT
            if rival and any(t.measured > trial.measured for t in records.ranking(number)):
                return None
    config, key = networks.ordered(network, machine, trial.config), network.key
    return Match(key, "exact", config, trial.seconds, machine, key, "", IN_CONTEXT)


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
    missing = [kernel for kernel, match in matches.items() if not (match and match.kind == "exact")]
    for kernel in missing:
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
    tasks = _tasks(records, problem)
    here = {n: task for n, task in tasks.items() if identity(task.machine) == identity(machine)}
    for number, task in here.items():
        if objective in (None, task.objective):
            for trial in records.ranking(number):
                why = staleness(task, trial, spaces_or_none(task.parsed or problem, machine))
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
