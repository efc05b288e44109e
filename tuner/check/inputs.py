"""Seeded inputs for any problem, mostly made from its specs alone.

Reals are random and 8-bit integers take their whole range. Weights and scales are sized so that
results are near 1: there activations are not flat, and quantized outputs do not all saturate.
"""

import zlib
from collections.abc import Iterator
from math import prod, sqrt

import numpy as np

from tilewright.kernels.reference import examples
from tilewright.kernels.reference.bounds import Array
from tilewright.kernels.reference.pieces import Box, shape_of
from tilewright.problems.dtypes import DType
from tilewright.problems.problem import Problem
from tilewright.problems.tensor import Shape
from tilewright.tuner.check.buffers import blocks

# The size of a typical result that is stored as an 8-bit integer.
_QUANTIZED_RESULT = 32


def random_inputs(problem: Problem, seed: int = 0) -> dict[str, Array]:
    """Every input, in its logical shape and own dtype."""
    return {name: random_input(problem, name, seed) for name in problem.inputs}


def random_input(problem: Problem, name: str, seed: int = 0) -> Array:
    values = np.empty(problem.inputs[name].shape, problem.inputs[name].dtype)
    for box, block in random_blocks(problem, name, seed):
        values[box] = block
    return values


def random_blocks(problem: Problem, name: str, seed: int = 0) -> Iterator[tuple[Box, Array]]:
    """One input, a little at a time."""
    spec, whole = problem.inputs[name], examples(problem, seed).get(name)
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if whole is None and name.endswith("_precomputed_reductions"):
        quantized = random_input(problem, name.removesuffix("_precomputed_reductions"), seed)
        sums = quantized.reshape(*quantized.shape[:-1], spec.shape[-1], -1).sum(-1, dtype=np.int64)
        whole = sums[tuple(slice(size) for size in spec.shape)]
    for box in blocks(spec.shape, spec.order):
        if whole is None:
            values = _drawn(problem, name, shape_of(box), rng)
        else:
            values = np.broadcast_to(whole, spec.shape)[box]
        yield box, np.asarray(values).astype(spec.dtype)


def _drawn(problem: Problem, name: str, shape: Shape, rng: np.random.Generator) -> Array:
    spec = problem.inputs[name]
    if name.endswith("_scales"):
        return rng.uniform(0.5, 1.5, shape) * _scale(problem, name)
    if name.endswith("_condition"):
        return rng.integers(0, 2, shape) * rng.integers(1, 100, shape)
    if name == "key_length":  # nearly full, since that is what gets timed
        return np.full(shape, problem.inputs["key"].shape[-1] * 15 // 16)
    if name == "variance":
        return rng.uniform(0.25, 4, shape)
    if spec.type.is_integer:
        least, greatest = _integer_range(problem, name)
        wide = np.int16 if spec.type.bits <= 8 else np.int64
        return rng.integers(least, greatest, shape, wide, endpoint=True)
    values = rng.standard_normal(shape, np.float32) * np.float32(_deviation(problem, name))
    if name in ("src", "src0") and (count := _nan_count(problem, prod(spec.shape))):
        values[rng.random(shape, np.float32) < count / prod(spec.shape)] = np.nan
    return values


def _nan_count(problem: Problem, size: int) -> int:
    """Maxima and minima must keep NaN, so it is put where it reaches about one result in 16."""
    forward = getattr(problem, "forward", problem)
    specs = (*problem.inputs.values(), *problem.outputs.values())
    if getattr(forward, "alg", "") not in ("min", "max") or any(s.type.bits < 8 for s in specs):
        return 0
    results = prod(forward.outputs["dst"].shape)
    return min(results, size // prod(getattr(forward, "kernel", ()))) // 16


def _terms(problem: Problem) -> float:
    """How many products make one result."""
    results = sum(prod(spec.shape) for spec in problem.outputs.values())
    return max(1, problem.operations / 2 / max(1, results))


def _type_of(problem: Problem, name: str) -> DType | None:
    spec = problem.inputs.get(name) or problem.outputs.get(name)
    return spec.type if spec else None


def _is_narrow(type: DType | None) -> bool:
    return type is not None and type.is_integer and type.bits <= 8


def _deviation(problem: Problem, name: str) -> float:
    """The standard deviation of a real input."""
    if name in ("wei", "gate"):
        return 1 / sqrt(_terms(problem)) if problem.inputs[name].type.bits > 8 else 1
    if not name.startswith("src"):
        return 1
    if _is_narrow(_type_of(problem, "dst")) and "dst_scales" not in problem.inputs:
        return _QUANTIZED_RESULT
    return 1 if problem.operations else 3


def _integer_range(problem: Problem, name: str) -> tuple[int, int]:
    least, greatest = problem.inputs[name].type.limits
    low, high = least, greatest
    if name.endswith("_zero_points"):
        type = _type_of(problem, name.removesuffix("_zero_points"))
        start, end = type.limits if type and _is_narrow(type) else (-16, 16)
        middle, reach = min((start + end) // 2, greatest), (end - start) // 8 + 1
        low, high = middle - reach, middle + reach
    elif name in ("src", "wei") and _saturates(problem):
        high = max(1, round(sqrt(3 * _QUANTIZED_RESULT / sqrt(_terms(problem)))))
        low = -high
    elif greatest > 255 and not name.startswith("src"):
        low, high = -100, 100
    return max(low, least), min(high, greatest)


def _saturates(problem: Problem) -> bool:
    """Whether full-range operands would leave nothing of a result but its sign."""
    scaled = any(name.endswith("_scales") for name in problem.inputs)
    return bool(problem.operations) and _is_narrow(_type_of(problem, "dst")) and not scaled


def _magnitude(problem: Problem, name: str) -> float:
    """A typical value of an input, before its scale."""
    if name not in problem.inputs:
        return 1
    if problem.inputs[name].type.is_integer:
        return _integer_range(problem, name)[1] / 2
    return _deviation(problem, name)


def _scale(problem: Problem, name: str) -> float:
    """The scales share the work of bringing a result near 1, and `dst`'s spreads it out again."""
    argument = name.removesuffix("_scales")
    factors = ["src", "wei"] if problem.operations else ["src" if argument == "dst" else argument]
    result = sqrt(_terms(problem)) * prod(_magnitude(problem, factor) for factor in factors)
    scaled = sum(f"{factor}_scales" in problem.inputs for factor in factors)
    narrow = _is_narrow(_type_of(problem, "dst"))
    if argument == "dst":
        return (1 if scaled else result) / (_QUANTIZED_RESULT if narrow else 1)
    wanted = _QUANTIZED_RESULT if narrow and "dst_scales" not in problem.inputs else 1
    return float((wanted / result) ** (1 / max(1, scaled)))
