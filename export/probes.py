"""What a bundle's self-check needs: short inputs to repeat, and samples of the right output."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from tilewright.deploy.ranges import range_space
from tilewright.exporter import network
from tilewright.exporter.corners import corner
from tilewright.exporter.plan import ExportedKernel, Variant
from tilewright.kernels.reference import examples, expected
from tilewright.kernels.reference.bounds import Array, Bounds
from tilewright.problems import ranges, sizes
from tilewright.problems.custom import Custom
from tilewright.problems.drivers.grouped import Grouped
from tilewright.problems.drivers.sparse import Sparse
from tilewright.problems.dtypes import DType
from tilewright.problems.model import Model
from tilewright.problems.network import Network
from tilewright.problems.problem import Problem
from tilewright.problems.samples import Point
from tilewright.problems.tensor import TensorSpec
from tilewright.runtime.portable.argument import Argument
from tilewright.runtime.signature import signature
from tilewright.schedules.composite.network.space import NetworkSpace
from tilewright.tuner.check.buffers import GuardedBuffer
from tilewright.tuner.check.inputs import random_input
from tilewright.tuner.check.results import Expectation

# Primes, so that no tile size lines an input up with itself or with the next one.
_PERIODS = (127, 131, 113, 109, 107, 103)
_SAMPLES = 48
_MOST_ELEMENTS = 2**27  # Beyond it, the float64 reference takes gigabytes.
_MOST_GPU_OPERATIONS = 2**35  # A GPU's problems can be far more than its host computes in a minute.
_ODD = 3
# A model is checked at small sizes, and at more of them while its references take a few seconds.
_MODEL_OPERATIONS, _OPERATIONS_A_WEIGHT = 2**33, 100
_MOST_ENTRIES = 2048  # Of a sparse operand. Indices cannot be repeated, so all are stored.
# What is done to real inputs, in turn, until every output has finite values to compare.
_REMEDIES: tuple[Callable[[Array], Array], ...] = (np.asarray, np.abs, lambda x: np.abs(x) / 16)

Sample = tuple[str, int, int, int]
"""An output's name, an element's offset, and its range as ranks (self_check.c)."""


@dataclass(frozen=True)
class Probe:
    patterns: dict[str, bytes]
    samples: list[Sample]


def probes_of(kernel: ExportedKernel) -> Iterator[tuple[Point, Probe | None]]:
    problem = kernel.problem
    if not kernel.model:
        points = probed_points(problem, [variant for variant, _ in kernel.variants])
        yield from ((point, probe(problem.at(point), kernel.on_device)) for point in points)
        return
    small = {name: min(max(r.low, _ODD), r.high) for name, r in problem.ranges.items()}
    weights = sum(array.size for array in kernel.model.weights.values())
    budget, ladder = _MODEL_OPERATIONS, _doubling(problem)[::2]
    for i, point in enumerate([small, *(point for point in ladder if point != small)]):
        budget -= sizes.evaluated(problem.operations, point) + _OPERATIONS_A_WEIGHT * weights
        if budget >= 0 or not i:
            call = problem.at(point)
            assert isinstance(call, Network)
            yield point, _model_probe(kernel.model, call)


def _doubling(problem: Problem) -> list[dict[str, int]]:
    """From the least sizes that are not empty, doubling the smallest at each step."""
    points = [point := {name: min(max(r.low, 1), r.high) for name, r in problem.ranges.items()}]
    while growing := [name for name, r in problem.ranges.items() if point[name] < r.high]:
        name = min(growing, key=point.__getitem__)
        points.append(point := point | {name: min(2 * point[name], problem.ranges[name].high)})
    return points


def _model_probe(model: Model, call: Network) -> Probe | None:
    """With the model's own weights, and its state as it starts."""
    patterns, rng = {}, np.random.default_rng(0)
    for i, port in enumerate(model.inputs.values()):
        dtype, period = call.inputs[port.argument].dtype, _PERIODS[i % len(_PERIODS)]
        low, high = port.limits or (1, 1)  # Other integers are mostly masks.
        is_integer = dtype.kind in "iu"
        values = rng.integers(low, high + 1, period) if is_integer else rng.normal(size=period)
        patterns[port.argument] = values.astype(dtype).tobytes()
    memory = {name: _repeated(each, call.inputs[name]).data for name, each in patterns.items()}
    memory |= {name: np.zeros(_specs(call)[name].nbytes, np.uint8) for name in model.state}
    for argument in (Argument(**each) for each in signature(call)):
        if argument.name in model.weights:
            array = argument.memory(model.weights[argument.name])[0]
            memory[argument.name] = array.ravel("K").view(np.uint8)
    with np.errstate(all="ignore"):
        bounds = network.reference(call, memory, trials=1)
        specs = ((port.argument, call.outputs[port.argument]) for port in model.outputs.values())
        found = [_samples(n, s, np.zeros(len(s.shape), int), s.shape, bounds[n]) for n, s in specs]
    return Probe(patterns, [sample for each in found for sample in each]) if any(found) else None


def probed_points(problem: Problem, variants: Sequence[Variant]) -> list[Point]:
    """Sizes at which every part runs: those of a range, or of a graph's kernels."""
    if not ranges.is_whole(problem):
        return [problem.sample_point]
    points = [part.at for variant in variants for part, _ in variant.parts]
    if isinstance(problem, Network):
        points = _covering(problem, variants)
    return [point for i, point in enumerate(points) if point not in points[:i]]


def _covering(graph: Network, variants: Sequence[Variant]) -> list[Point]:
    """From the least work up, each point that reaches a part which no earlier one does."""
    candidates = _doubling(graph)
    kernels = []
    for machine, config in ((each.whole.machine, each.whole.config) for each in variants):
        configs = NetworkSpace(graph, machine).parted(config)
        for step in {(step.problem, step.sizes): step for step in graph.steps}.values():
            if ranges.is_whole(step.problem):
                space = range_space(step.problem, machine)
                parts = space.parted(configs[step.problem] or space.default())
                kernels.append((step, [part for part, _ in parts]))
    own = (part.at for step, parts in kernels if not step.sizes for part in parts)
    candidates += [{**candidates[0], **at} for at in own]
    points: list[Point] = []
    reached: set[tuple[int, int]] = set()
    for point in sorted(candidates, key=lambda point: prod(point.values())):
        taken = {
            (i, ranges.serving(step.problem, parts, step.point(point)))
            for i, (step, parts) in enumerate(kernels)
        }
        points += [point] * (not points or not taken <= reached)
        reached |= taken
    return points


def probe(problem: Problem, on_gpu: bool = False) -> Probe | None:
    """None if the problem is too large, or if none of its results is finite."""
    if isinstance(problem, Sparse):
        count = min(problem.count, _MOST_ENTRIES, _MOST_ELEMENTS // 8 // max(problem.matrix.shape))
        sparsity = 1 - count / prod(problem.matrix.shape)
        problem = replace(problem, encoding=problem.encoding._replace(sparsity=sparsity))
    small = corner(problem) if _is_large(problem, on_gpu) else problem
    if small is None or _is_large(small, on_gpu):
        return None
    outputs = {name for name, spec in problem.outputs.items() if prod(spec.shape)}
    for remedy in _REMEDIES:
        patterns = _patterns(small, remedy)
        with np.errstate(all="ignore"):
            samples = list(_expected(problem, small, patterns))
        if {name for name, *_ in samples} == outputs:
            break
    return Probe(patterns, samples) if samples or not outputs else None


def _is_large(problem: Problem, on_gpu: bool) -> bool:
    if isinstance(problem, Network):
        return any(_is_large(step.problem, on_gpu) for step in problem.steps)
    largest = max(spec.span for spec in _specs(problem).values())
    return largest > _MOST_ELEMENTS or (on_gpu and problem.operations > _MOST_GPU_OPERATIONS)


def _specs(problem: Problem) -> dict[str, TensorSpec]:
    return {**problem.inputs, **problem.outputs}


def _expected(problem: Problem, small: Problem, patterns: Mapping[str, bytes]) -> Iterator[Sample]:
    """From the whole problem, or from its first and last corners, each the size of `small`."""
    whole, part = _specs(problem), _specs(small)
    for is_last in (False,) if small is problem else (False, True):
        starts = {n: np.subtract(whole[n].shape, part[n].shape) * is_last for n in part}
        if isinstance(problem, Network):
            memory = {name: _repeated(patterns[name], whole[name]).data for name in patterns}
            bounds: Mapping[str, Bounds] = network.reference(problem, memory)
        elif small is problem:
            inputs = {name: _repeated(patterns[name], whole[name]).read() for name in patterns}
            bounds = expected(problem, inputs)
        else:
            inputs = {n: _block(patterns[n], whole[n], starts[n], part[n].shape) for n in patterns}
            bounds = expected(small, inputs)
        for name, spec in small.outputs.items():
            yield from _samples(name, whole[name], starts[name], spec.shape, bounds[name])


def _repeated(pattern: bytes, spec: TensorSpec) -> GuardedBuffer:
    buffer = GuardedBuffer(spec, 0, guarded=False)
    buffer.data[:] = np.resize(np.frombuffer(pattern, np.uint8), spec.nbytes)
    return buffer


def _block(pattern: bytes, spec: TensorSpec, start: Array, shape: tuple[int, ...]) -> Array:
    """Part of a tensor that repeats the pattern."""
    period = TensorSpec.plain((8 * len(pattern) // spec.type.bits,), spec.type)
    index = [i + first for i, first in zip(np.indices(shape, sparse=True), start, strict=True)]
    return np.asarray(_repeated(pattern, period).read()[spec.layout.offset(index) % period.span])


def _patterns(problem: Problem, remedy: Callable[[Array], Array]) -> dict[str, bytes]:
    patterns: dict[str, bytes] = {}
    structured = examples(problem, 0) if isinstance(problem, Sparse | Grouped | Custom) else {}
    for i, (name, spec) in enumerate(problem.inputs.items()):
        if name == "src_precomputed_reductions":
            src = _repeated(patterns["src"], problem.inputs["src"]).read()
            patterns[name] = _reductions(src, spec)
        elif name in structured or (isinstance(problem, Sparse) and name in problem.entries):
            buffer = GuardedBuffer(spec, 0, guarded=False)
            buffer.write(random_input(problem, name))
            patterns[name] = buffer.data.tobytes()
        else:
            period = _PERIODS[i % len(_PERIODS)]
            values = _example(problem, name).ravel()[: 2 * period]
            values = values if spec.type.is_integer else remedy(values).astype(spec.dtype)
            patterns[name] = _pattern(values, spec.type, period)
    return patterns


def _example(problem: Problem, name: str) -> Array:
    if isinstance(problem, Network):
        return network.example(problem, name)
    return random_input(problem, name)


def _pattern(values: Array, type: DType, period: int) -> bytes:
    if type.bits > 4:
        return values[:period].tobytes()
    nibbles = np.resize(values.view(np.uint8), 2 * period)
    return bytes(nibbles[::2] & 15 | nibbles[1::2] << 4)


def _reductions(src: Array, spec: TensorSpec) -> bytes:
    """These must be the sums of `src`. Those of a row-major one repeat as it does."""
    grouped = src.astype(np.int64).reshape(*src.shape[:-1], spec.shape[-1], -1).sum(axis=-1)
    sums = grouped[tuple(map(slice, spec.shape))].astype(spec.dtype).ravel()
    repeats = np.array_equal(sums, np.resize(sums[: _PERIODS[0]], sums.size))
    return bytes(sums[: _PERIODS[0]] if repeats else sums)


def _samples(
    name: str, spec: TensorSpec, start: Array, shape: tuple[int, ...], bounds: Bounds
) -> list[Sample]:
    """Of the block at `start`: its ends, then half that are not zero, and half from anywhere."""
    if not (count := prod(shape)):
        return []
    rng, value = np.random.default_rng(0), np.broadcast_to(bounds.value, shape)
    drawn = rng.integers(count, size=256 * _SAMPLES)
    telling = drawn[np.abs(value.flat[drawn]) > 0][: _SAMPLES // 2 - 1]
    flat = np.unique([0, count - 1, *telling, *drawn[len(telling) + 2 - _SAMPLES :]])
    index = np.unravel_index(flat, shape)
    parts = (np.broadcast_to(p, shape)[index] for p in (bounds.value, bounds.low, bounds.high))
    wanted = Expectation(name, TensorSpec.plain(flat.shape, spec.type), Bounds(*parts))
    kept = wanted.measured
    offsets = spec.layout.offset([i + first for i, first in zip(index, start, strict=True)])[kept]
    ends = (_ordered(end[kept].astype(spec.dtype), spec) for end in (wanted.low, wanted.high))
    return [(name, at, low, high) for at, low, high in zip(offsets.tolist(), *ends, strict=True)]


def _ordered(values: Array, spec: TensorSpec) -> list[int]:
    if spec.type.is_integer:
        return [int(value) for value in values]
    patterns: list[int] = values.view(f"u{spec.dtype.itemsize}").tolist()
    sign = 0 if spec.type is DType.E8M0 else 1 << spec.type.bits - 1
    return [sign - bits if bits & sign else bits for bits in patterns]
