"""How close a time is to what the machine allows."""

from tilewright.deploy.database.records import Roof
from tilewright.problems import Problem
from tilewright.problems.ranges import sampled

_IMPOSSIBLE = 8


def footprint(problem: Problem) -> int:
    """The bytes that any kernel must touch, at the problem's sample point."""
    problem = sampled(problem)
    return sum(spec.nbytes for spec in {**problem.inputs, **problem.outputs}.values())


def share(problem: Problem, roof: Roof, seconds: float) -> tuple[float, str] | None:
    """The part of the limit that is reached, and whether that is `peak` or `bandwidth`."""
    problem = sampled(problem)
    if problem.operations and not roof.peak:
        return None
    shares = []
    if problem.operations:
        shares.append((problem.operations / roof.peak / seconds, "peak"))
    if roof.bandwidth:
        shares.append((footprint(problem) / roof.bandwidth / seconds, "bandwidth"))
    # Far over the limit, it reads only some of its tensors, as a gather does of its table.
    return max((each for each in shares if each[0] < _IMPOSSIBLE), default=None)
