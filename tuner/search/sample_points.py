"""From a workload to what is searched: fixed problems, and the weighted parts of ranges."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from tilewright.problems import Problem, parse, ranges
from tilewright.problems.network import Network
from tilewright.problems.samples import Part, Point, parts_of
from tilewright.schedules.registry import for_target
from tilewright.targets.backend import backend_of

Call = tuple[Point, float]
"""Sizes, and how often the workload has them."""


@dataclass(frozen=True)
class RangePlan:
    """A range with its parts, and for each of those its problem and weight.

    The weights follow a log's sizes if it `has_calls`. The user chose the parts if it `is_listed`.
    """

    whole: Problem
    parts: Sequence[Part]
    problems: Sequence[Problem]
    weights: Sequence[float]
    has_calls: bool = False
    is_listed: bool = False


def planned(
    given: Mapping[Problem, float], target: str
) -> tuple[dict[Problem, float], list[RangePlan]]:
    """The weight of each fixed problem and part, in the order given, and the ranges among them."""
    kernels: dict[Problem, float] = defaultdict(float)
    spellings: dict[object, Problem] = {}
    for each, weight in given.items():
        for kernel, count in each.kernels.items() if isinstance(each, Network) else [(each, 1)]:
            problem = parse(for_target(kernel, target).key)
            if problem.ranges:  # All of one form take the first one's names.
                first = spellings.setdefault(ranges.form(problem), problem)
                if first.ranges.keys() != problem.ranges.keys():
                    problem = _renamed(problem, ranges.whole_of(first))
            kernels[problem] += weight * count
    calls: dict[Problem, list[Call]] = {p: [] for p in kernels if ranges.is_whole(p)}
    in_graphs = {k for each in given if isinstance(each, Network) for k in each.kernels}
    for fixed in [p for p in given if p in kernels and not p.ranges and p not in in_graphs]:
        for whole in calls:
            if point := ranges.point_in(whole, fixed):
                calls[whole].append((point, kernels.pop(fixed)))
                break
    listed: dict[Problem, list[Problem]] = defaultdict(list)
    for part in [p for p in kernels if p.is_part]:
        if (whole := ranges.whole_of(part)) in calls:
            calls[whole].append((part.sample_point, kernels.pop(part)))
        else:
            listed[whole].append(part)
    on_device = backend_of(target).on_device
    plans = {
        whole: _chosen(whole, kernels[whole], found, on_device) for whole, found in calls.items()
    }
    weights: dict[Problem, float] = {}
    for problem, weight in kernels.items():
        plan = plans.get(problem)
        weights |= zip(plan.problems, plan.weights, strict=True) if plan else {problem: weight}
    return weights, [*plans.values(), *_listed(listed, kernels)]


def _renamed(problem: Problem, whole: Problem) -> Problem:
    point = ranges.translated(problem.sample_point, problem, whole)
    return whole.near(point) if problem.is_part else whole


def _chosen(whole: Problem, weight: float, calls: Sequence[Call], on_device: bool) -> RangePlan:
    """The usual parts. Each that has calls moves its sample point to the median of their work."""
    parts = parts_of(whole, on_device)
    inside: list[list[Call]] = [[] for _ in parts]
    for call in sorted(calls, key=lambda call: ranges.work(whole, call[0])):
        inside[ranges.serving(whole, parts, call[0])].append(call)
    for i, found in enumerate(inside):
        totals = list(accumulate(count * ranges.work(whole, at) for at, count in found))
        for (at, _), total in zip(found, totals, strict=True):
            if total and 2 * total >= totals[-1]:
                parts[i] = replace(parts[i], at=at)
                break
    weights = [sum(n for _, n in found) if calls else weight / len(parts) for found in inside]
    return RangePlan(whole, parts, [whole.near(part.at) for part in parts], weights, bool(calls))


def _listed(
    listed: Mapping[Problem, Sequence[Problem]], weights: Mapping[Problem, float]
) -> Iterator[RangePlan]:
    for whole, given in listed.items():
        if len(parts := ranges.split(whole, (each.sample_point for each in given))) > 1:
            problems = [next(p for p in given if p.sample_point == part.at) for part in parts]
            own = [weights[problem] for problem in problems]
            yield RangePlan(whole, parts, problems, own, len(set(own)) > 1, is_listed=True)
