"""Configs for an untuned problem, adapted from the winners of the problems most like it."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import zip_longest

from tilewright.deploy.database.records import Records, Task
from tilewright.problems import Problem, ranges
from tilewright.runtime.config import Config
from tilewright.schedules.registry import spaces_or_none
from tilewright.schedules.space import Space
from tilewright.targets.machine import Machine


def suggestions(
    records: Records, problem: Problem, machine: Machine
) -> Iterator[tuple[Task, Config]]:
    """The winner of each like task, made legal for the problem, from the closest task outwards."""
    if ranges.is_whole(problem):
        return
    spaces = {space.name: space for space in spaces_or_none(problem, machine)}
    tasks = records.tasks(driver=problem.key.partition(" ")[0])
    distances = {number: distance(problem, machine, task) for number, task in tasks.items()}
    for number in sorted(tasks, key=lambda number: (distances[number], -number)):
        task = tasks[number]
        if math.isinf(distances[number]) or (other := task.parsed) is None:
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
    other, there = task.parsed, task.machine
    if other is None or ranges.is_whole(other) or _kind(problem, machine) != _kind(other, there):
        return math.inf
    total = 2 * abs(math.log2(machine.threads / there.threads))
    problem, other = _sampled(problem), _sampled(other)
    total += (machine.model != there.model) + (machine.target != there.target)
    total += (problem.attributes != other.attributes) / 2
    ours, theirs = {**problem.inputs, **problem.outputs}, {**other.inputs, **other.outputs}
    for name in ours.keys() & theirs.keys():
        if not name.startswith(("post_op", "bia")) and not name.endswith(("scales", "points")):
            sizes = zip_longest(ours[name].shape[::-1], theirs[name].shape[::-1], fillvalue=1)
            total += sum(abs(math.log2((a or 1) / (b or 1))) for a, b in sizes) / 2
            total += (ours[name].order != theirs[name].order) / 2
    return total


_sampled = lru_cache(maxsize=16384)(ranges.sampled)


def _kind(problem: Problem, machine: Machine) -> tuple[object, ...]:
    operands = [spec.type for spec in problem.inputs.values()][: 2 if problem.operations else 1]
    return problem.driver, operands, machine.target.architecture, machine.target.vector_bits
