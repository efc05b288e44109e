"""The points of a problem's ranges at which kernels are made, and which calls each one serves."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import isqrt

from tilewright.problems import sizes
from tilewright.problems.problem import Problem

STEP = 4
"""A measure grows by this factor from one sample point to the next."""
_MOST_OPERATIONS, _MOST_ELEMENTS, _MOST_ROWS = 1 << 30, 1 << 20, 256
"""Beyond so much work, or so much of another measure, a larger call wants the same kernel."""
_MOST_GPU_OPERATIONS, _MOST_GPU_ELEMENTS, _MOST_GPU_ROWS = 1 << 39, 1 << 26, 1024

Point = Mapping[str, int]


@dataclass(frozen=True)
class Part:
    """The code for calls in which none of `Problem.measures` is over its limit. None is no limit.

    It is right at every size, and fastest `at` its sample point. A call takes the first that fits.
    """

    at: Point
    limits: tuple[int | None, ...]


def parts_of(problem: Problem, on_device: bool = False) -> list[Part]:
    """A ladder of points for the first measure, and from each a ladder for the next.

    A GPU's ladder doubles. There a part serves calls up to its point, since the config that fills
    the GPU once would need a second wave of blocks for a little more.
    """
    lows = {name: min(max(r.low, 1), r.high) for name, r in problem.ranges.items()}
    return list(_parts(problem, problem.measures, lows, (), set(), on_device))


def _parts(
    problem: Problem,
    measures: Sequence[int],
    start: Point,
    limits: tuple[int | None, ...],
    settled: set[str],
    on_device: bool,
) -> Iterator[Part]:
    if not measures:
        yield Part(start, limits)
        return
    measure, *others = measures
    names = [name for name in sizes.ranges_in([measure]) if name not in settled]
    enough = _MOST_ROWS if others else _MOST_OPERATIONS if problem.operations else _MOST_ELEMENTS
    if on_device:
        work = _MOST_GPU_OPERATIONS if problem.operations else _MOST_GPU_ELEMENTS
        enough = _MOST_GPU_ROWS if others else work
    step = 2 if on_device and not others else STEP
    points = list(_ladder(problem, measure, start, names, enough, step))
    values = [sizes.evaluated(measure, point) for point in points]
    for point, value, following in zip(points, values, [*values[1:], None], strict=True):
        limit = None if following is None else value if on_device else isqrt(value * following)
        yield from _parts(problem, others, point, (*limits, limit), settled | {*names}, on_device)


def _ladder(
    problem: Problem, measure: int, start: Point, names: Sequence[str], enough: int, step: int
) -> Iterator[Point]:
    """Sizes double in turn. A batch grows last, since what suits one sample suits several."""
    shapes = (spec.shape for spec in problem.outputs.values())
    batch = sizes.ranges_in(shape[0] for shape in shapes if len(shape) > 2)
    point, reached = dict(start), sizes.evaluated(measure, start)
    yield start
    while reached < enough and (growing := [n for n in names if point[n] < problem.ranges[n].high]):
        name = min(growing, key=lambda name: (name in batch, point[name]))
        point[name] = min(2 * point[name], problem.ranges[name].high)
        ended = all(point[name] == problem.ranges[name].high for name in names)
        if (value := sizes.evaluated(measure, point)) >= max(1, reached) * (
            step // 2 if ended else step
        ):
            reached = value
            yield dict(point)
