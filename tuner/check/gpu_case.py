"""Checking a problem that is too large for a reference on the host.

Its inputs repeat along the axes whose results are independent, such as a matmul's rows and columns.
The reference of one period then bounds every element of the output. Periods are prime, so that a
tile in the wrong place does not pass for its neighbour.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, product
from math import prod
from typing import Any, TypeVar

import numpy as np

from tilewright.kernels.reference.bounds import Array
from tilewright.problems.gradient import Gradient
from tilewright.problems.problem import Problem
from tilewright.problems.tensor import Shape, TensorSpec
from tilewright.tuner.check.buffers import NAN_BYTE, GuardedBuffer
from tilewright.tuner.check.case import Case
from tilewright.tuner.check.errors import WrongResultError

_LARGE_ELEMENTS, _LARGE_OPERATIONS = 1 << 21, 1 << 31
_LINES, _SLICES = 509, 3  # the periods of a matrix's rows or columns, and of whole matrices
_CHANNELS, _LAYERS = 7, ("conv", "deconv", "ip")
_BY_SAMPLE = (*_LAYERS, "pool", "lrn", "resampling", "eltwise", "gnorm", "lnorm")

P = TypeVar("P", bound=Problem)
Cut = Mapping[str, tuple[int, int]]
"""An independent axis: its dimension and period in each field of the problem that has it."""


def case_for(problem: Problem, sizes: Mapping[str, int] | None = None) -> Case:
    """A problem with ranges is taken at these `sizes`, by default its sample point."""
    sizes = {**problem.sample_point, **(sizes or {})}
    problem = problem.at(sizes)
    elements = sum(spec.span for spec in (*problem.inputs.values(), *problem.outputs.values()))
    large = elements > _LARGE_ELEMENTS or problem.operations > _LARGE_OPERATIONS
    period = period_of(problem) if large else problem
    case = Case(problem) if period is problem else RepeatedCase(problem, period)
    case.sizes = sizes
    return case


class RepeatedCase(Case):
    def __init__(self, problem: Problem, period: Problem) -> None:
        self.problem, self.sizes, self._period = problem, {}, Case(period)
        specs = {**problem.inputs, **problem.outputs}
        self.buffers = {name: GuardedBuffer(spec, NAN_BYTE, False) for name, spec in specs.items()}
        for name, buffer in self.buffers.items():
            buffer.write(_repeated(self._period.buffers[name].read(), buffer.spec))
        if problem.inplace:
            self.buffers["src"] = self.buffers["dst"]
        self._blank = {name: self.buffers[name].memory.copy() for name in problem.outputs}

    @property
    def nbytes(self) -> int:
        return self._period.nbytes + sum(buffer.memory.size for buffer in self.buffers.values())

    def check(self, run: Callable[[], None]) -> float:
        self.refill()
        run()
        small, periods = self._period.buffers, {}
        for name, blank in self._blank.items():
            if self.buffers[name].strayed_from(blank):
                raise WrongResultError(f"memory outside the elements of {name} was written")
            periods[name] = _distinct_periods(self.buffers[name].read(), small[name].spec.shape)
        firsts = {name: next(each) for name, each in periods.items()}
        others = ({name: each} for name, rest in periods.items() for each in rest)

        def write(other: dict[str, Array]) -> None:
            for name, values in (firsts | other).items():
                small[name].write(values)

        return max(self._period.check(partial(write, each)) for each in chain([{}], others))


def period_of(problem: Problem, along_queries: bool = True) -> Problem:
    """The problem cut down along each independent axis; itself, if there is none to cut."""
    if isinstance(problem, Gradient) and problem.forward.driver in ("sdpa", *_LAYERS):
        forward = period_of(problem.forward, along_queries=False)  # A key's gradient sums them.
        if "diff_wei" in problem.outputs:
            forward = _by_channel(problem.forward)
        return problem if forward is problem.forward else replace(problem, forward=forward)
    if list(problem.outputs) != ["dst"]:
        return problem
    return _cut(problem, _cuts(problem, along_queries))


def _by_channel(layer: Any) -> Any:
    """The gradient of weights sums over samples, so it is the channels or groups that repeat."""
    if (groups := getattr(layer, "groups", 1)) > 1:
        inputs, outputs = (_SLICES * spec.shape[1] // groups for spec in (layer.src, layer.dst))
        cut = {"src": (1, inputs), "dst": (1, outputs), "wei": (0, _SLICES), "bias": (0, outputs)}
        return replace(_cut(layer, [cut]), groups=_SLICES) if groups > _SLICES else layer
    period, first = _LINES if layer.driver == "ip" else _CHANNELS, -len(layer.src.shape)
    outward = {"dst": (1, period), "wei": (first, period), "bias": (0, period)}
    return _cut(layer, [outward, {"src": (1, period), "wei": (first + 1, period)}])


def _cut(problem: P, cuts: Iterable[Cut]) -> P:
    for cut in cuts:
        fields, sizes = dict[str, Any](), set()
        for field, (dim, period) in cut.items():
            if (spec := getattr(problem, field)) and spec.shape[dim] > period:
                shape = list(spec.shape)
                sizes.add((shape[dim], period))
                shape[dim] = period
                fields[field] = TensorSpec.plain(tuple(shape), spec.type)
        if fields and _changes(problem, smaller := replace(problem, **fields)) <= sizes:
            problem = smaller  # Otherwise scales come in groups along the axis.
    return problem


def _cuts(problem: Any, along_queries: bool) -> Iterator[Cut]:
    if problem.driver == "matmul":
        yield dict.fromkeys(("src", "dst", "bias"), (-2, _LINES))
        yield dict.fromkeys(("wei", "dst", "bias"), (-1, _LINES))
        for dim in range(len(problem.dst.shape) - 2):
            yield dict.fromkeys(("src", "wei", "dst", "bias"), (dim, _SLICES))
    elif problem.driver == "sdpa" and not (problem.attributes.dropout or problem.by_sequence):
        heads = _SLICES * problem.src.shape[1] // problem.keys.shape[1]
        yield dict.fromkeys(("src", "dst", "keys", "values"), (0, _SLICES))
        yield {"src": (1, heads), "dst": (1, heads), "keys": (1, _SLICES), "values": (1, _SLICES)}
        if along_queries and not problem.mask.startswith("causal"):
            yield dict.fromkeys(("src", "dst"), (2, _LINES))
    elif problem.driver in _BY_SAMPLE or (problem.driver == "softmax" and problem.axis > 0):
        rank = len(problem.dst.shape)
        if rank > 1:
            yield dict.fromkeys(("src", "dst"), (0, _LINES if rank == 2 else _SLICES))


def _changes(problem: Problem, smaller: Problem) -> set[tuple[int, int]]:
    """Each size of an input that differs, before and after."""
    shapes = ((spec.shape, smaller.inputs[name].shape) for name, spec in problem.inputs.items())
    return {(a, b) for pair in shapes for a, b in zip(*pair, strict=True) if a != b}


def _repeated(values: Array, spec: TensorSpec) -> Array:
    """Built in the order of the tensor's memory, so that storing it is a plain copy."""
    stored = np.ascontiguousarray(values.transpose(spec.order))
    sizes = [spec.shape[dim] for dim in spec.order]
    counts = [-(-size // max(1, n)) for size, n in zip(sizes, stored.shape, strict=True)]
    tiled = np.tile(stored.view(f"u{stored.itemsize}"), counts)[tuple(map(slice, sizes))]
    return tiled.view(values.dtype).transpose(np.argsort(spec.order))


def _distinct_periods(values: Array, shape: Shape) -> Iterator[Array]:
    """The first period, and all others unless they repeat it to the bit, as they usually do."""
    bits, first = values.view(f"u{values.itemsize}"), values[tuple(map(slice, shape))]
    repeats = prod(shape) > 0
    for dim, period in enumerate(shape):
        along = np.moveaxis(bits, dim, 0)
        repeats &= np.array_equal(along[period:], along[: len(along) - period])
        bits = np.moveaxis(along[:period], 0, dim)
    yield first
    starts = (range(0, size, max(1, n)) for size, n in zip(values.shape, shape, strict=True))
    for start in () if repeats else product(*starts):
        part = values[tuple(slice(i, i + n) for i, n in zip(start, shape, strict=True))]
        whole = first.copy()
        whole[tuple(map(slice, part.shape))] = part
        yield whole
