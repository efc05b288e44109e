"""A graph's reference for a bundle's self-check: the references of its steps, one after another."""

from collections.abc import Mapping

import numpy as np

from tilewright.kernels.reference import expected
from tilewright.kernels.reference.bounds import Array, Bounds
from tilewright.problems.network import Network, Step
from tilewright.problems.places import PACKED, SHARED, At
from tilewright.problems.tensor import TensorSpec
from tilewright.tuner.check.buffers import GuardedBuffer
from tilewright.tuner.check.inputs import random_input
from tilewright.tuner.check.results import Expectation

_MARGIN = 8
"""How many times further from the reference than in the trial runs an output may lie."""


def example(network: Network, name: str) -> Array:
    """Random values for an input, of the size that the first step to compute with it expects."""
    spec, places, rng = network.inputs[name], {name}, np.random.default_rng(list(name.encode()))
    copies: set[At] = set()
    for step in network.steps:
        for argument, at in step.places:
            if argument in step.problem.outputs or not (at.base in places or at in copies):
                continue
            if step.problem.driver == "reorder" and argument == "src":
                copies.add(dict(step.places)["dst"])
            elif step.constant and not spec.type.is_integer and sum(n > 1 for n in spec.shape) < 2:
                return rng.uniform(0.5, 1.5, 256).astype(spec.dtype)  # It may be a variance.
            elif step.problem.inputs[argument].type == spec.type:
                return random_input(step.problem, argument)
    return rng.uniform(0, 8, 256).astype(spec.dtype)


def reference(network: Network, memory: Mapping[str, Array], trials: int = 2) -> dict[str, Bounds]:
    """`memory` has the bytes of each input.

    Bounds do not carry through a step. So two trial runs give every result on the way one end of
    its bounds and then the other, and show how far the errors that are allowed move an output.
    """
    exact, *tried = (_run(network, memory, end) for end in (None, False, True)[: 1 + trials])
    bounds = {}
    for name, (value, low, high) in exact.items():
        gaps = np.abs([trial[name][0] - value for trial in tried])
        error = _MARGIN * gaps.max(initial=0, where=np.isfinite(gaps))
        if error > np.abs(value).max(initial=0, where=np.isfinite(value)) / 2:
            error = np.inf  # So wide a range would pass a wrong kernel.
        bounds[name] = Bounds(value, low - error, high + error)
    return bounds


def _run(
    network: Network, inputs: Mapping[str, Array], end: bool | None
) -> dict[str, tuple[Array, Array, Array]]:
    sizes = {SHARED: network.shared_bytes, PACKED: network.kept_bytes}
    sizes |= {name: spec.nbytes for name, spec in network.outputs.items()}
    memory = {**{base: np.zeros(size, np.uint8) for base, size in sizes.items()}, **inputs}
    memory |= {name: memory[name].copy() for name in inputs.keys() & network.outputs.keys()}
    rng, results = np.random.default_rng(0), {}
    for step in network.steps:
        given = {name: _operand(step, name, memory) for name in step.problem.inputs}
        for name, bounds in expected(step.problem, given).items():
            if (at := dict(step.places).get(name)) is None:
                continue
            spec = step.problem.outputs[name]
            wanted = Expectation(name, spec, bounds)
            values = wanted.value
            if end is not None:
                is_high = rng.integers(2, size=spec.shape, dtype=bool) == end
                ends = np.where(is_high, wanted.high, wanted.low)
                values = np.where(wanted.measured, ends, values)
            buffer = GuardedBuffer(spec, 0, guarded=False)
            buffer.data[:] = _bytes_at(at, spec, memory)  # Others' values may lie in its gaps.
            buffer.write(values.astype(spec.dtype))
            _bytes_at(at, spec, memory)[:] = buffer.data
            if at.base not in inputs and (whole := network.outputs.get(at.base)):
                value, low, high = (
                    _viewed(part, spec, whole) for part in (bounds.value, bounds.low, bounds.high)
                )
                results[at.base] = value, low, high
    return results


def _operand(step: Step, name: str, memory: Mapping[str, Array]) -> Array:
    spec, at = step.problem.inputs[name], dict(step.places).get(name)
    if at is None:
        return np.full(spec.shape, spec.default, spec.dtype)
    buffer = GuardedBuffer(spec, 0, guarded=False)
    buffer.data[:] = _bytes_at(at, spec, memory)
    return buffer.read()


def _bytes_at(at: At, spec: TensorSpec, memory: Mapping[str, Array]) -> Array:
    assert isinstance(at.offset, int)
    return memory[at.base][at.offset : at.offset + spec.nbytes]


def _viewed(values: Array, spec: TensorSpec, view: TensorSpec) -> Array:
    """Values that are stored as `spec`, as another tensor in the same memory has them."""
    flat = np.zeros(max(spec.span, view.span))
    flat[spec.layout.offset(np.indices(spec.shape, sparse=True))] = values
    return np.asarray(flat[view.layout.offset(np.indices(view.shape, sparse=True))])
