"""Composite kernels around one main kernel, their model, whose knobs they take."""

from dataclasses import replace

from tilewright.problems.attributes import Quantizer
from tilewright.problems.drivers.grouped import Grouped
from tilewright.problems.drivers.matmul import Matmul, any_rows
from tilewright.problems.problem import Problem
from tilewright.problems.staged import Staged
from tilewright.problems.tensor import Layout, TensorSpec
from tilewright.targets.machine import Machine


def model_of(problem: Problem, machine: Machine) -> Problem | None:
    if problem.ranges and not problem.is_part:  # Each of its parts has one.
        return None
    if isinstance(problem, Staged):
        return problem.first
    if isinstance(problem, Grouped) and not machine.target.backend.on_device:
        return _one_group(problem)
    return None


def _one_group(p: Grouped) -> Matmul:
    """It takes any number of rows, and is blocked for those of a typical row's group."""
    sizes = p.at(p.sample_point).sizes
    rows = any_rows(max(2, sum(size * size for size in sizes) // max(1, sum(sizes))))

    def own(quantizers: tuple[Quantizer, ...]) -> tuple[Quantizer, ...]:
        return tuple(replace(q, mask=q.mask >> 1) if q.argument == "wei" else q for q in quantizers)

    src, dst = (TensorSpec.plain((rows, spec.shape[1]), spec.type) for spec in (p.src, p.dst))
    wei = TensorSpec(p.wei.shape[1:], p.wei.type, Layout(p.wei.layout.strides[1:]))
    bias = p.bias and TensorSpec.plain((1, p.bias.shape[1]), p.bias.type)
    given = p.attributes
    attributes = replace(given, scales=own(given.scales), zero_points=own(given.zero_points))
    return Matmul(src, dst, wei, bias, p.variable_weights, (1, 0), attributes=attributes)
