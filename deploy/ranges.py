"""A range's config, from the records of its parts.

`tune` stores the parts that it joined, with their measured boundaries, as a trial of the whole
range. Without a current one, the parts' own winners are joined in the commonest layout.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import log

from tilewright.deploy.database.records import Objective, Records, Task, Trial, in_order, staleness
from tilewright.problems import ranges
from tilewright.problems.problem import Problem
from tilewright.problems.samples import Part, Point
from tilewright.runtime.config import Config
from tilewright.schedules.composite.range.space import RangeSpace
from tilewright.schedules.registry import spaces_for
from tilewright.targets.machine import Machine

Found = tuple[int, Task, Problem]
"""A task, with its number and its problem."""


@dataclass(frozen=True)
class PartRecord:
    """A part of a range. Its config was measured at its sample point, if it has a `trial`."""

    part: Part
    config: Config
    trial: Trial | None = None


def tasks_like(records: Records, problem: Problem) -> Iterator[Found]:
    """The tasks of a range and of its parts, under any names for the sizes."""
    for number, task in records.tasks(driver=problem.key.partition(" ")[0], ranged=True).items():
        if (other := task.parsed) and other.ranges and ranges.form(other) == ranges.form(problem):
            yield number, task, other


def range_space(whole: Problem, machine: Machine) -> RangeSpace:
    [space] = spaces_for(whole, machine)
    assert isinstance(space, RangeSpace)
    return space


class RangeRecords:
    """What is current among some tasks of one range, machine and objective."""

    def __init__(self, whole: Problem, machine: Machine) -> None:
        self._whole, self._space = whole, range_space(whole, machine)
        self._trials: dict[tuple[int, ...], list[Trial]] = defaultdict(list)
        self._joined: list[tuple[Trial, Problem]] = []
        self.latest = 0.0

    def read(self, records: Records, tasks: Sequence[Found]) -> None:
        for number, task, problem in tasks:
            spaces = spaces_for(problem, self._space.machine)
            for trial in (t for t in records.ranking(number) if not staleness(task, t, spaces)):
                self.latest = max(self.latest, trial.measured)
                if problem.is_part:
                    point = ranges.translated(problem.sample_point, problem, self._whole)
                    trial = replace(trial, config=in_order(trial.config, spaces))
                    self._trials[tuple(point.values())].append(trial)
                else:
                    self._joined.append((trial, problem))

    def parts(self, points: Sequence[Point] = ()) -> tuple[list[PartRecord], float | None]:
        """The parts, at just these `points` if any, and the mean time that `tune` found."""
        for trial, problem in sorted(self._joined, key=lambda pair: -pair[0].measured):
            found = [
                self._record(replace(p, at=ranges.translated(p.at, problem, self._whole)), config)
                for p, config in self._space.parted(trial.config)
            ]
            if not points or [each.part.at for each in found] == list(points):
                return found, trial.seconds
        return self._assembled(ranges.split(self._whole, points) if points else self._all()), None

    def _record(self, part: Part, config: Config) -> PartRecord:
        trial = next((each for each in self._at(part) if each.config == config), None)
        return PartRecord(part, trial.config if trial else config, trial)

    def _at(self, part: Part) -> list[Trial]:
        trials = self._trials.get(tuple(part.at[name] for name in self._whole.ranges), [])
        return sorted(trials, key=lambda trial: trial.rank, reverse=True)

    def _all(self) -> list[Part]:
        """The usual parts, each replaced by those that were measured among its sizes."""
        usual, inside = self._space.parts, defaultdict(list)
        for values in self._trials:
            point = dict(zip(self._whole.ranges, values, strict=True))
            inside[ranges.serving(self._whole, usual, point)].append(point)
        groups = (ranges.split(self._whole, inside[i] or [p.at], p) for i, p in enumerate(usual))
        return [part for group in groups for part in group]

    def _assembled(self, parts: Sequence[Part]) -> list[PartRecord]:
        space = self._space
        best: dict[Config, dict[int, Trial]] = defaultdict(dict)
        for i, part in enumerate(parts):
            for trial in self._at(part):
                best[space.layout(part, trial.config)].setdefault(i, trial)

        def merit(trials: dict[int, Trial]) -> tuple[float, ...]:
            confirmed = sum(trial.confirmed for trial in trials.values())
            return confirmed, len(trials), -sum(log(t.seconds or 1) for t in trials.values())

        trials = max(best.values(), key=merit, default={})
        leader = parts[max(trials, default=-1)]
        lead = trials[max(trials)].config if trials else space.spaces_at(leader)[0].default()
        found = []
        for i, part in enumerate(parts):
            if i in trials:
                found.append(PartRecord(part, trials[i].config, trials[i]))
            elif narrowed := space.narrowed(part, space.layout(leader, lead)):
                found.append(PartRecord(part, narrowed[0].default()))
            else:  # No schedule for its sample point reads that layout.
                found.append(PartRecord(replace(part, at=leader.at), lead))
        return found


def by_objective(tasks: Sequence[Found]) -> dict[Objective, list[Found]]:
    groups = defaultdict(list)
    for each in tasks:
        groups[each[1].objective].append(each)
    return groups
