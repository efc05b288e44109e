"""Standing in for a problem that is too large for its float64 reference.

Along some dimensions, the batch above all, results depend only on inputs at the same index. A
problem with those cut short gives the first results of the whole, and the last.
"""

import re

from tilewright.problems import Problem, parse
from tilewright.problems.errors import InputError

_PRODUCT_SIDE = 256  # A multiple of the usual groups of scales.
_BY_IMAGE = ("conv", "deconv", "ip", "pool", "lrn", "resampling")
_BY_ROW = ("eltwise", "binary", "softmax", "lnorm")
_JOINS_ALL = re.compile(
    r"--dir=BWD|dropout|--(packed|pages|append|keys=[lp])|rounding-mode|precomputed-reductions"
)


def corner(problem: Problem) -> Problem | None:
    """None if no dimension is known to be independent."""
    head, _, shapes = problem.text.rpartition(" ")
    if _JOINS_ALL.search(head):
        return None
    if problem.driver in _BY_IMAGE:
        shapes = re.sub(r"mb\d+", "mb1", shapes)
        if problem.driver == "ip" and problem.outputs["dst"].shape[1] > _PRODUCT_SIDE:
            shapes = re.sub(r"oc\d+", f"oc{_PRODUCT_SIDE}", shapes)
    elif problem.driver in ("matmul", "sdpa", *_BY_ROW):
        dims = [list(map(int, shape.split("x"))) for shape in shapes.split(":")]
        _cut(problem, dims)
        shapes = ":".join("x".join(map(str, shape)) for shape in dims)
    else:
        return None
    try:
        small = parse(f"{head} {shapes}")
    except InputError:
        return None
    return small if small.inputs.keys() == problem.inputs.keys() else None


def _cut(problem: Problem, dims: list[list[int]]) -> None:
    rank = len(dims[0])
    if problem.driver in _BY_ROW:
        joined = getattr(problem, "axis", rank - 1) if problem.driver in _BY_ROW[2:] else None
        most = {d: _PRODUCT_SIDE if d == rank - 1 else 1 for d in range(rank) if d != joined}
    else:
        most = dict.fromkeys(range(rank - 2), 1)
    for position, shape in enumerate(dims):
        sides = ([-2], [-1], [-2, -1])[position] if problem.driver == "matmul" else []
        for d, size in (most | dict.fromkeys(sides, _PRODUCT_SIDE)).items():
            shape[d] = min(shape[d], size)
