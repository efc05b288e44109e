"""Gradients that are forward problems over the same memory, and so have those schedules.

The gradient of a convolution's src is the deconvolution of diff_dst by the same weights, read with
their input and output channels exchanged. That is a change of strides, and nothing is copied.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from tilewright.problems.drivers.conv import Convolution, Deconvolution
from tilewright.problems.drivers.ip import InnerProduct
from tilewright.problems.drivers.matmul import Matmul
from tilewright.problems.drivers.shuffle import Shuffle
from tilewright.problems.gradient import Gradient
from tilewright.problems.primitive import DATA
from tilewright.problems.problem import Problem
from tilewright.problems.tensor import Layout, TensorSpec

_DATA_NAMES = {"src": "diff_dst", "dst": "diff_src"}


class Mirror(NamedTuple):
    """A forward problem, and the gradient's name for each of its arguments that has another."""

    problem: Problem
    names: Mapping[str, str]


def mirror(problem: Problem) -> Mirror | None:
    if not isinstance(problem, Gradient) or problem.direction != DATA:
        return None
    mirrored = data_mirror(problem.forward)
    return Mirror(mirrored, _DATA_NAMES) if mirrored else None


def data_mirror(forward: Problem) -> Problem | None:
    """The problem that takes diff_dst as its src, and gives diff_src as its dst."""
    match forward:
        case Convolution():
            return _convolution_data(forward)
        case InnerProduct():
            return _inner_product_data(forward)
        case Shuffle():
            return replace(forward, group=forward.src.shape[forward.axis] // forward.group or 1)
    return None


def view(spec: TensorSpec, dims: Sequence[int | None]) -> TensorSpec:
    """The same memory with its dimensions in another order. None adds one of size 1."""
    shape = tuple(1 if d is None else spec.shape[d] for d in dims)
    strides = tuple(max(1, spec.span) if d is None else spec.layout.strides[d] for d in dims)
    blocks = tuple((dims.index(d), size) for d, size in spec.layout.blocks)
    return TensorSpec(shape, spec.type, Layout(strides, blocks))


def _swapped(spec: TensorSpec, first: int = 0) -> TensorSpec:
    return view(spec, [*range(first), first + 1, first, *range(first + 2, len(spec.shape))])


def _convolution_data(p: Convolution) -> Convolution:
    kind = Convolution if isinstance(p, Deconvolution) else Deconvolution
    wei = _swapped(p.wei, int(p.has_group_dimension))
    geometry = p.strides, p.dilations, p.padding, p.groups, "direct"
    return kind(p.dst, p.src, wei, None, p.variable_weights, *geometry, attributes=p.attributes)


def _matrices(p: InnerProduct) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
    """src, wei and dst as matrices: one if their features lie alike, or one for each pixel."""
    pair, pixels = (p.src, p.wei), range(2, len(p.src.shape))
    orders = {tuple(d for d in spec.order if d == 0 or spec.shape[d] > 1) for spec in pair}
    if len(orders) == 1 and min(orders)[0] == 0 and not any(spec.layout.blocks for spec in pair):
        src, wei = (TensorSpec.plain((s.shape[0], prod(s.shape[1:])), s.type) for s in pair)
        return src, wei, p.dst
    src, wei = (view(spec, [*pixels, 0, 1]) for spec in pair)
    return src, wei, view(p.dst, [*(None for _ in pixels), 0, 1])


def _inner_product_data(p: InnerProduct) -> Matmul:
    src, wei, dst = _matrices(p)
    return Matmul(dst, src, wei, None, p.variable_weights, attributes=p.attributes)
