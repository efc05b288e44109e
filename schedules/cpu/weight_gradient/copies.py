"""Copies of the images that the gradient of a layer's weights reads across their channels."""

import operator
from collections.abc import Mapping
from dataclasses import replace

from tvm import te, tirx

from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.stream.sweep import Job, VectorConfig, sweeps
from tilewright.dsl.cpu.stream.walk import variables_for
from tilewright.dsl.expr import Expr, Tensor, Var, as_read, index, simplify, stride_of, substitute
from tilewright.dsl.expr.declaration import value_type
from tilewright.dsl.patterns.contraction import Contraction, Factor
from tilewright.dsl.patterns.matching import refusal, require
from tilewright.problems.dtypes import DType
from tilewright.problems.places import SHARED
from tilewright.problems.tensor import Layout, Shape, TensorSpec


class ImageCopies:
    """Each method gives a factor that reads a copy; `plans` are the phases that make them."""

    def __init__(self, memory: Memory, pace: VectorConfig) -> None:
        self.memory, self.pace = memory, pace
        self.plans: list[Plan] = []

    def channels_last(self, factor: Factor) -> Factor:
        """An image that lies so already is read in place."""
        image, at = source_of(factor)
        spec = self.memory.specs[image.name]
        if spec.shape[1] == 1 or (spec.layout.strides[1], spec.layout.blocks) == (1, ()):
            return factor
        copy = self._keep(f"{image.name}_copy", spec.shape, spec.type)
        own = variables_for(spec.shape)
        self.plans += sweeps(self.memory, [Job(copy.name, list(own), image(*own), own)], self.pace)
        return replace(factor, quantized=copy(*at))

    def padded(self, factor: Factor, extents: Mapping[Var, int]) -> Factor:
        """The copy has the padding in it, so that no tap needs a test."""
        image, at = source_of(factor)
        spec = self.memory.specs[image.name]

        def corner(i: Expr, values: Mapping[Var, int]) -> int:
            return int(simplify(substitute(i, {v: index(n) for v, n in values.items()})))

        steps = (stride_of(i, var) for i in at for var in extents)
        require(all(step is not None and step >= 0 for step in steps), "windows slide forwards")
        margins = [-corner(i, dict.fromkeys(extents, 0)) for i in at]
        ends = [corner(i, {v: n - 1 for v, n in extents.items()}) + 1 for i in at]
        shape = tuple(map(operator.add, margins, map(max, ends, spec.shape)))
        copy = self._keep(f"{image.name}_padded", shape, spec.type, self.pace.lanes)
        whole, own = variables_for(shape), variables_for(spec.shape)
        zero = tirx.const(0, value_type(spec.type))
        inner = list(map(operator.add, own, margins))
        jobs = [Job(copy.name, list(whole), zero, whole), Job(copy.name, inner, image(*own), own)]
        for job in jobs[shape == spec.shape :]:
            self.plans += sweeps(self.memory, [job], self.pace)
        moved = (simplify(i + m) for i, m in zip(at, margins, strict=True))
        return replace(factor, quantized=copy(*moved), inside=None)

    def _keep(self, name: str, shape: Shape, type: DType, room: int = 0) -> Tensor:
        """A channels-last tensor in scratch memory, with `room` for reading past its end."""
        layout = Layout.dense(shape, [0, *range(2, len(shape)), 1])
        self.memory.keep(name, TensorSpec(shape, type, layout), SHARED)
        self.memory.reserve(f"{name}_room", [room], "float64")
        return te.placeholder([index(size) for size in shape], value_type(type), name)


def windows_last(op: Contraction, image: str) -> tuple[Factor, Factor]:
    """The factors, the second being the one that reads windows of this image."""
    return (op.b, op.a) if source_of(op.a)[0].name == image else (op.a, op.b)


def source_of(factor: Factor) -> tuple[Tensor, list[Expr]]:
    if (found := as_read(factor.quantized)) is None:
        raise refusal("each factor is an element of an image")
    return found
