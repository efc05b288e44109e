"""What every contestant shares: the same random bytes, and one way to be run and timed."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilewright.kernels.reference import examples
from tilewright.problems import Problem
from tilewright.problems.dtypes import DType
from tilewright.problems.tensor import TensorSpec
from tilewright.runtime.portable.memory import Array, lasting

Buffers = dict[str, Array]
"""The bytes of each argument, laid out as the problem says."""

_POOL = 1_000_003  # Larger tensors repeat this many random values.


class NotOfferedError(Exception):
    """The library has no kernel for the problem."""


@dataclass(frozen=True)
class Side:
    """`time(n)` gives the seconds of n calls, which take the sets of buffers in turn.

    `result` gives the values of the first output after the first call.
    """

    name: str
    kernel: str
    time: Callable[[int], float]
    result: Callable[[], Array]


def random_buffers(problem: Problem) -> Buffers:
    generator = np.random.default_rng(0)
    specs = {**problem.outputs, **problem.inputs}
    buffers = {name: _random(name, spec, generator) for name, spec in specs.items()}
    for name, array in examples(problem, 0).items():
        if spec := problem.inputs.get(name):
            offsets = spec.layout.offset(np.indices(spec.shape, sparse=True))
            buffers[name].view(spec.dtype)[offsets] = array
    return buffers


def compared(problem: Problem) -> str:
    """The output on which the sides must agree."""
    return next(iter(problem.outputs))


def copy(data: Array) -> Array:
    """Every side gets its memory from one allocator, so pages and alignment favour none."""
    duplicate = lasting(data.size)
    duplicate[:] = data
    return duplicate


def values(spec: TensorSpec, data: Array) -> Array:
    """A tensor as float32, in its logical shape."""
    if spec.type.bits == 4:
        data = np.stack([data & 15, data >> 4], axis=-1).ravel()
    flat = data.view(spec.dtype).astype(np.float32)
    if spec.layout.blocks:
        return flat[spec.layout.offset(np.indices(spec.shape, sparse=True))]
    strides = [4 * stride for stride in spec.layout.strides]
    return np.lib.stride_tricks.as_strided(flat, spec.shape, strides)


def _random(name: str, spec: TensorSpec, generator: np.random.Generator) -> Array:
    count = min(spec.span, _POOL)
    if spec.type.bits == 4:
        pool = generator.integers(0, 256, count, np.uint8)
    elif spec.default is not None:
        pool = np.full(count, spec.default).astype(spec.dtype)
    elif spec.type.is_integer:
        # Without VNNI, oneDNN's sums of two products saturate if the weights have all eight bits.
        bits = 4 if name.endswith("zero_points") else 7 if name == "wei" else 8
        least, greatest = -(1 << bits - 1), (1 << bits - 1) - 1
        least, greatest = (0, greatest - least) if spec.type == DType.U8 else (least, greatest)
        pool = generator.integers(least, greatest + 1, count).astype(spec.dtype)
    elif name.endswith(("scales", "variance")):
        pool = generator.uniform(0.5, 1.5, count).astype(spec.dtype)
    else:
        pool = generator.standard_normal(count, np.float32).astype(spec.dtype)
    return copy(np.resize(pool.view(np.uint8), spec.nbytes))
