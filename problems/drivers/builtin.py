"""From options to a problem: a primitive, or its gradient, staged or sparse form."""

from tilewright.problems.drivers.grouped import Grouped
from tilewright.problems.drivers.matmul import Matmul
from tilewright.problems.drivers.sparse import Sparse, read_encoding
from tilewright.problems.errors import ConflictError, UnsupportedError
from tilewright.problems.gradient import Gradient
from tilewright.problems.options import Options
from tilewright.problems.primitive import BOTH, DATA, WEIGHTS, Primitive
from tilewright.problems.problem import Problem
from tilewright.problems.staged import Staged, is_staged

_BACKWARD = {"BWD_D": DATA, "BWD_W": WEIGHTS, "BWD_WB": WEIGHTS, "BWD_DW": BOTH}


def build(kind: type[Primitive], options: Options, descriptor: str, name: str = "") -> Problem:
    written = options["dir"].upper()
    if kind is Matmul and (encoded := _encoded_matmul(options, descriptor, name)):
        return encoded
    if (direction := _BACKWARD.get(written)) is None:
        problem = kind.build_forward(options, descriptor, name)
        return Staged.of(problem) if is_staged(problem) else problem
    if direction not in kind.directions:
        known = " or ".join(kind.directions)
        raise ConflictError(f"{kind.driver} has no --dir={written}; backward, it takes {known}")
    training = Options({**options.settings, "dir": "FWD_B" if written == "BWD_WB" else "FWD_D"})
    forward = kind.build_forward(training, descriptor, name)
    if forward.ranges:
        raise UnsupportedError(f"backward propagation needs fixed sizes, not {_names(forward)}")
    return Gradient.of(forward.for_backward(options, direction), direction)


def _encoded_matmul(options: Options, descriptor: str, name: str) -> Problem | None:
    """The sparse or grouped matmul, if the options ask for one."""
    encoding = options.read("encoding", read_encoding)
    if not (encoding or options["grouped"]):
        return None
    problem = (Grouped if options["grouped"] else Matmul).build_forward(options, descriptor, name)
    beside = [n for n in ("encoding", "grouped", "strides") if options[n].strip(":")]
    if len(beside) > 1 or options["runtime_dims_masks"].strip("0:") or is_staged(problem):
        raise UnsupportedError(
            f"--{beside[0]} takes no other encoding, strides, run-time dimensions, dropout, "
            "stochastic rounding or computed scales"
        )
    if encoding and problem.ranges:
        raise UnsupportedError(f"a sparse matmul needs fixed sizes, not {_names(problem)}")
    return Sparse.of(problem, encoding) if encoding else problem


def _names(problem: Problem) -> str:
    return ", ".join(f"{{{name}}}" for name in problem.ranges)
