"""Random values for the inputs that must have some structure, such as indices."""

from math import prod, sqrt

import numpy as np

from tilewright.kernels.reference import pointwise, sequences
from tilewright.kernels.reference.bounds import Array
from tilewright.problems.drivers.grouped import Grouped
from tilewright.problems.drivers.pointwise import Pointwise
from tilewright.problems.drivers.rnn import Recurrent
from tilewright.problems.drivers.sdpa import AttentionProblem
from tilewright.problems.drivers.sparse import Sparse
from tilewright.problems.gradient import Gradient
from tilewright.problems.primitive import Primitive
from tilewright.problems.problem import Problem
from tilewright.problems.staged import Staged

_AT_ONCE = 1 << 16


def structured(problem: Problem, rng: np.random.Generator) -> dict[str, Array]:
    match problem:
        case Gradient():
            return structured(problem.forward, rng)
        case Grouped():
            return {"offsets": np.cumsum(problem.sizes)}
        case AttentionProblem():  # Near the usual scale, but too far for a kernel to ignore.
            return {
                "sm_scale": np.array([0.75 * problem.scale]),
                **_drawn(problem, rng),
                **sequences.examples(problem, rng),
            }
        case Pointwise():
            return pointwise.examples(problem, rng)
        case Sparse():
            return _sparse(problem, rng)
        case Recurrent():
            return _rnn(problem, rng)
        case Staged():
            return _drawn(problem, rng)
    return _parameters(problem) if isinstance(problem, Primitive) else {}


def _parameters(problem: Primitive) -> dict[str, Array]:
    """Typical values, which the peers of a benchmark are given too."""
    specs = problem.runtime_parameters
    return {name: np.full(spec.shape, problem.typical(name)) for name, spec in specs.items()}


def _sparse(problem: Sparse, rng: np.random.Generator) -> dict[str, Array]:
    rows, width = problem.matrix.shape
    row, col = (np.empty(problem.count, np.int32) for _ in range(2))
    size = rows * width
    step = _AT_ONCE * (size // problem.count)  # So many places hold about `_AT_ONCE` entries.
    for first in range(0, size, step):
        end = min(size, first + step)
        start, stop = (problem.count * each // size for each in (first, end))
        places = first + np.sort(rng.choice(end - first, stop - start, replace=False))
        row[start:stop], col[start:stop] = np.divmod(places, width)
    parts = {"row": row, "col": col, "indices": col, "count": np.array([problem.count])}
    parts["indptr"] = np.searchsorted(row, np.arange(rows + 1, dtype=np.int32))
    named = {f"{problem.encoding.operand}_{name}": part for name, part in parts.items()}
    return {name: part for name, part in named.items() if name in problem.inputs}


def _rnn(problem: Recurrent, rng: np.random.Generator) -> dict[str, Array]:
    """Inputs under which gates neither saturate nor blow up."""
    specs, made = problem.inputs, _parameters(problem)
    for name in problem.constants:
        if not specs[name].type.is_integer:
            made[name] = np.empty(shape := specs[name].shape, specs[name].dtype)
            for part in np.array_split(made[name].ravel(), 1 + prod(shape) // _AT_ONCE):
                part[:] = rng.standard_normal(part.size) / sqrt(2 * shape[2])
    for name in sorted(specs.keys() & {"attention", "workspace"}):
        made[name] = rng.uniform(-0.9 if problem.activation else 0.1, 0.9, specs[name].shape)
    for name in sorted(specs.keys() & {"wei_scales", "projection_scales"}):
        made[name] = rng.uniform(0.5, 1.5, specs[name].shape) / (100 * sqrt(problem.state))
    if "src_scales" in specs:
        made["src_scales"] = rng.uniform(0.9, 1.1, (1, 1)) / 64
        made["src_zero_points"] = np.full((1, 1), sum(problem.src.type.limits) // 2 + 5)
    return made


def _drawn(problem: Problem, rng: np.random.Generator) -> dict[str, Array]:
    made = {
        n: rng.integers(2**63, size=1) for n in ("dropout_seed", "dropout_offset", "rounding_seed")
    }
    dropout = problem.attributes.dropout
    return made | {"dropout_probability": np.array([(dropout and dropout.probability) or 0.5])}
