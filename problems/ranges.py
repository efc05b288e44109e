"""How problems with ranges relate to their parts, to each other and to fixed problems."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import lru_cache
from itertools import pairwise
from math import isqrt
from typing import Any

from tilewright.problems import sizes, values
from tilewright.problems.drivers.matmul import Matmul
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.parser import parse, single_case
from tilewright.problems.problem import Problem
from tilewright.problems.samples import STEP, Part, Point

ROWS, MINIBATCH = "rows", "mb"
MASKS = "runtime_dims_masks"

_MOST_GUESSES = 1 << 12


def is_whole(problem: Problem) -> bool:
    """Whether it has ranges and no sample point."""
    return bool(problem.ranges) and not problem.is_part


def whole_of(problem: Problem) -> Problem:
    """The range that a part belongs to."""
    ranges = problem.ranges.items()
    return _unmasked(problem.at({name: sizes.named(r._replace(at=None)) for name, r in ranges}))


def _unmasked(problem: Problem) -> Problem:
    if isinstance(problem, Matmul):
        return replace(problem, runtime_dims_masks=(0, 0))
    inner = ((each.name, getattr(problem, each.name)) for each in fields(problem))
    changes: dict[str, Any] = {n: _unmasked(p) for n, p in inner if isinstance(p, Problem)}
    return replace(problem, **changes) if changes else problem


def sampled(problem: Problem) -> Problem:
    """The fixed problem at its sample point."""
    return problem.at(problem.sample_point)


@lru_cache(maxsize=16384)
def form(problem: Problem) -> str:
    """A key that the parts of equal ranges share, whatever their sizes are called."""
    whole = whole_of(problem)
    ranges = enumerate(whole.ranges[name] for name in _names(whole))
    return whole.at({r.name: sizes.named(r._replace(name=f"size{i}")) for i, r in ranges}).key


def translated(point: Point, theirs: Problem, ours: Problem) -> dict[str, int]:
    """A point of one problem, under the names that another of its form gives the sizes."""
    return dict(sorted(zip(_names(ours), map(point.__getitem__, _names(theirs)), strict=True)))


def is_same_part(part: Problem, other: Problem) -> bool:
    """Of two problems of one form."""
    return other.is_part and translated(other.sample_point, other, part) == part.sample_point


def _names(problem: Problem) -> list[str]:
    """Its sizes in the order that its tensors bring them in."""
    specs = (*problem.inputs.values(), *problem.outputs.values())
    found = (sizes.ranges_in([n]).values() for spec in specs for n in spec.shape)
    ordered = (r for each in found for r in sorted(each, key=lambda r: (r.high, r.low)))
    return list(dict.fromkeys([*(each.name for each in ordered), *problem.ranges]))


def point_text(point: Point) -> str:
    return "+".join(f"{name}={value}" for name, value in point.items())


def read_point(text: str, problem: Problem) -> dict[str, int]:
    """The problem's own sizes, among those that `point_text` wrote."""
    given = dict(entry.partition("=")[::2] for entry in text.split("+"))
    return {name: values.integer(given.get(name, "")) for name in problem.ranges}


def point_in(whole: Problem, fixed: Problem) -> dict[str, int] | None:
    """Sizes at which a range is a fixed problem, if there are any."""
    if whole.driver != fixed.driver or whole.inputs.keys() != fixed.inputs.keys():
        return None
    ours, theirs = ([*each.inputs.values(), *each.outputs.values()] for each in (whole, fixed))
    if [len(spec.shape) for spec in ours] != [len(spec.shape) for spec in theirs]:
        return None
    pairs = (zip(a.shape, b.shape, strict=True) for a, b in zip(ours, theirs, strict=True))
    for point in _solutions({pair for each in pairs for pair in each}, whole.ranges, {}):
        return point if parse(whole.at(point).key).key == fixed.key else None
    return None


def _solutions(
    equations: set[tuple[int, int]], ranges: Mapping[str, sizes.Range], point: dict[str, int]
) -> Iterator[dict[str, int]]:
    """A size that is alone in a dimension is solved for. Otherwise the narrowest is guessed."""
    equations = {(sizes.evaluated(size, point), value) for size, value in equations}
    if not all(sizes.least(size) <= value <= sizes.greatest(size) for size, value in equations):
        return
    if not (unknown := [each for name, each in ranges.items() if name not in point]):
        yield dict(sorted(point.items()))
        return
    name, low, high, _ = min(unknown, key=lambda each: each.high - each.low)
    guesses: Iterable[int] = range(low, min(high, low + _MOST_GUESSES) + 1)
    for size, value in sorted(equations, key=repr):
        if len(alone := sizes.ranges_in([size])) == 1:
            [(name, low, high, _)] = alone.values()
            while low < high:
                middle = (low + high) // 2
                is_short = sizes.evaluated(size, {name: middle}) < value
                low, high = (middle + 1, high) if is_short else (low, middle)
            guesses = range(low, min(ranges[name].high, low + 64) + 1)
            break
    for guess in guesses:
        yield from _solutions(equations, ranges, point | {name: guess})


# ---- Parts ----


def serving(problem: Problem, parts: Sequence[Part], point: Point) -> int:
    """Which of the parts a call with these sizes takes."""
    found = [sizes.evaluated(measure, point) for measure in problem.measures]

    def fits(part: Part) -> bool:
        return all(end is None or n <= end for n, end in zip(found, part.limits, strict=True))

    return next(i for i, part in enumerate(parts) if fits(part))


def work(problem: Problem, point: Point) -> int:
    return sizes.evaluated(problem.measures[-1], point)


def split(problem: Problem, points: Iterable[Point], within: Part | None = None) -> list[Part]:
    """Parts at these points, each for the calls that are nearest to it on a logarithmic scale."""
    *outer, last = within.limits if within else [None] * len(problem.measures)
    by_work = dict(sorted({work(problem, point): point for point in points}.items()))
    ends = [*(isqrt(low * high) for low, high in pairwise(by_work)), last]
    return [Part(at, (*outer, end)) for at, end in zip(by_work.values(), ends, strict=True)]


def other_points(problem: Problem) -> list[dict[str, int]]:
    """Where a part is checked beside its sample point: its low ends, and two odd sizes near it."""
    point = problem.sample_point
    moves = (lambda n: 0, lambda n: n * 5 // 7 | 1, lambda n: n + 1)
    ranges = problem.ranges.items()
    found = [{n: min(max(move(point[n]), r.low), r.high) for n, r in ranges} for move in moves]
    return [each for i, each in enumerate(found) if each not in (point, *found[:i])]


# ---- Giving a fixed problem a range ----


def row_range(problem: Problem | str, first: int, last: int) -> list[Problem]:
    """Parts to tune and export, which a bundle joins into one kernel for any number of rows."""
    problem = parse(problem)
    if problem.driver != "matmul":
        raise UnsupportedError(f"only matmul takes a range of rows, not {problem.driver}")
    if not (type(first) is type(last) is int and 1 <= first <= last):
        raise InputError(f"rows {first!r} to {last!r} are not a range such as 1 to 2048")
    between = (STEP**n for n in range(last.bit_length()) if first < STEP**n < last)
    part = _with_any_rows(problem)
    return [parse(part.near({ROWS: rows}).text) for rows in sorted({first, *between, last})]


def _with_any_rows(problem: Problem) -> Problem:
    case, mask = single_case(problem.text), 1 << len(problem.inputs["src"].shape) - 2
    return replace(case, settings=case.settings | {MASKS: f"{mask}:0"}).build()


def widened(fixed: Problem, declared: sizes.Range) -> Problem | None:
    """With the range `rows` for a matmul's M, or `mb` for a minibatch. None if it has neither."""
    if declared.name == ROWS and fixed.driver == "matmul":
        return parse(whole_of(_with_any_rows(fixed)).at({ROWS: sizes.named(declared)}).text)
    case = single_case(fixed.text)
    token, found = re.subn("mb[0-9]+", "mb{mb}", case.token, count=1)
    if declared.name != MINIBATCH or not found:
        return None
    return replace(case, settings=case.settings | {"size": str(declared)}, token=token).build()
