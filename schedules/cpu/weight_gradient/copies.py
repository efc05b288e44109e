"""Copies of the images that the gradient of a layer's weights reads across their channels."""

import operator
from collections.abc import Mapping
from dataclasses import replace

from tilewright.dsl import lang
from tilewright.dsl.lang import Assignment, Contraction, Factor, Loops
from tilewright.problems.tensor import Layout, Shape
from tilewright.schedules.cpu.weight_gradient.space import Windows


def windows_as_b(op: Contraction, windows: Windows) -> Contraction:
    """The same sum, with the factor that reads the windows second."""
    return replace(op, a=op.b, b=op.a) if op.a.source()[0].name == windows.name else op


def channels_last(loops: Loops, factor: Factor) -> Factor:
    """The factor over a channels-last copy. An image that lies so already is read in place."""
    image, at = factor.source()
    spec = loops.memory.specs[image.name]
    if spec.shape[1] == 1 or (spec.layout.strides[1], spec.layout.blocks) == (1, ()):
        return factor
    copy, own = _allocate(loops, image, spec.shape), lang.variables_for(spec.shape)
    loops.assign(Assignment(copy.name, list(own), image(*own), own))
    return replace(factor, quantized=copy(*at))


def padded(loops: Loops, op: Contraction) -> Factor:
    """B over a copy that has the padding in it, so that no tap needs a test."""
    (image, at), extents = op.b.source(), {**op.extents, **op.k.extents}

    def value_at(i: lang.Expr, values: Mapping[lang.Var, int]) -> int:
        return int(lang.simplify(lang.substitute(i, {v: lang.index(n) for v, n in values.items()})))

    steps = (lang.stride_of(i, var) for i in at for var in extents)
    lang.require(all(step is not None and step >= 0 for step in steps), "windows slide forwards")
    margins = [-value_at(i, dict.fromkeys(extents, 0)) for i in at]
    ends = [value_at(i, {v: n - 1 for v, n in extents.items()}) + 1 for i in at]
    shape = tuple(map(operator.add, margins, map(max, ends, lang.shape(image))))
    copy = _allocate(loops, image, shape)
    # The last vector of a line of taps may reach past the end of the copy.
    loops.memory.allocate("overrun", [loops.target.lanes], "float64")
    whole, own = lang.variables_for(shape), lang.variables_for(lang.shape(image))
    if shape != lang.shape(image):
        loops.assign(Assignment(copy.name, list(whole), lang.constant(0, copy.dtype), whole))
    loops.assign(Assignment(copy.name, list(map(operator.add, own, margins)), image(*own), own))
    moved = (lang.simplify(i + margin) for i, margin in zip(at, margins, strict=True))
    return replace(op.b, quantized=copy(*moved), inside=None)


def _allocate(loops: Loops, image: lang.Tensor, shape: Shape) -> lang.Tensor:
    layout, type = (
        Layout.dense(shape, [0, *range(2, len(shape)), 1]),
        loops.memory.specs[image.name].type,
    )
    return loops.memory.allocate(f"{image.name}_copy", shape, type, layout=layout)
