"""What a bundle's self-check needs: short inputs to repeat, and samples of the right output."""

from dataclasses import dataclass
from math import prod

import numpy as np

from tilewright import kernels
from tilewright.kernels.bounds import Array, Bounds
from tilewright.problems.drivers.grouped import Grouped
from tilewright.problems.drivers.sparse import Sparse
from tilewright.problems.dtypes import DType
from tilewright.problems.network import Network
from tilewright.problems.problem import Problem
from tilewright.problems.tensor import TensorSpec
from tilewright.tuner.check_buffers import Buffer
from tilewright.tuner.check_inputs import random_input
from tilewright.tuner.check_results import Expectation

# Primes, so that no tile size lines an input up with itself or with the next one.
_PERIODS = (127, 131, 113, 109, 107, 103)
_SAMPLES = 48
_MOST_ELEMENTS = 2**27  # Beyond it, the float64 reference takes gigabytes.


@dataclass(frozen=True)
class Probe:
    """A sample is an output's name, an element's offset, and its range as ranks (self_check.c)."""

    patterns: dict[str, bytes]
    samples: list[tuple[str, int, int, int]]


def probe(problem: Problem) -> Probe | None:
    specs = {**problem.inputs, **problem.outputs}
    large = any(spec.span > _MOST_ELEMENTS for spec in specs.values())
    if large or isinstance(problem, Network | Sparse | Grouped):  # Indices cannot be repeated.
        return None
    patterns: dict[str, bytes] = {}
    inputs: dict[str, Array] = {}
    for i, (name, spec) in enumerate(problem.inputs.items()):
        if name == "src_precomputed_reductions":
            patterns[name] = _reductions(inputs["src"], spec)
        else:
            patterns[name] = _pattern(problem, name, _PERIODS[i % len(_PERIODS)])
        buffer = Buffer(spec, 0, guarded=False)
        buffer.data[:] = np.resize(np.frombuffer(patterns[name], np.uint8), spec.nbytes)
        inputs[name] = buffer.read()
    bounds = kernels.reference(problem, inputs)
    samples = [_samples(name, spec, bounds[name]) for name, spec in problem.outputs.items()]
    return Probe(patterns, [sample for output in samples for sample in output])


def _pattern(problem: Problem, name: str, period: int) -> bytes:
    values = random_input(problem, name).ravel()
    if problem.inputs[name].type.bits > 4:
        return values[:period].tobytes()
    nibbles = np.resize(values.view(np.uint8), 2 * period)
    return bytes(nibbles[::2] & 15 | nibbles[1::2] << 4)


def _reductions(src: Array, spec: TensorSpec) -> bytes:
    """These must be the sums of `src`. Those of a row-major one repeat as it does."""
    grouped = src.astype(np.int64).reshape(*src.shape[:-1], spec.shape[-1], -1).sum(axis=-1)
    sums = grouped[tuple(map(slice, spec.shape))].astype(spec.dtype).ravel()
    repeats = np.array_equal(sums, np.resize(sums[: _PERIODS[0]], sums.size))
    return bytes(sums[: _PERIODS[0]] if repeats else sums)


def _samples(name: str, spec: TensorSpec, bounds: Bounds) -> list[tuple[str, int, int, int]]:
    if not (count := prod(spec.shape)):
        return []
    flat = np.unique([0, count - 1, *np.random.default_rng(0).integers(count, size=_SAMPLES - 2)])
    index = np.unravel_index(flat, spec.shape)
    parts = (np.broadcast_to(p, spec.shape)[index] for p in (bounds.value, bounds.low, bounds.high))
    expected = Expectation(name, TensorSpec.plain(flat.shape, spec.type), Bounds(*parts))
    kept = expected.measured
    offsets = spec.layout.offset(index)[kept]
    ends = (_ordered(end[kept].astype(spec.dtype), spec) for end in (expected.low, expected.high))
    return [(name, at, low, high) for at, low, high in zip(offsets.tolist(), *ends, strict=True)]


def _ordered(values: Array, spec: TensorSpec) -> list[int]:
    if spec.type.is_integer:
        return [int(value) for value in values]
    patterns: list[int] = values.view(f"u{spec.dtype.itemsize}").tolist()
    sign = 0 if spec.type is DType.E8M0 else 1 << spec.type.bits - 1
    return [sign - bits if bits & sign else bits for bits in patterns]
