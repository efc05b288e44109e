"""A problem's arguments as plain data, which is all that a bundle knows of them."""

from math import prod

import numpy as np

from tilewright.problems import sizes
from tilewright.problems.drivers.sparse import Sparse
from tilewright.problems.problem import Problem
from tilewright.problems.tensor import Layout, TensorSpec
from tilewright.runtime.portable.manifest import JsonObject

_EXACT_SHAPES = (
    *("src", "wei", "dst", "diff_src", "diff_wei", "diff_dst"),
    *("query", "key", "value", "new_key", "new_value"),
)


def specs_of(problem: Problem) -> dict[str, TensorSpec]:
    """Inputs, then outputs."""
    inputs = {name: spec for name, spec in problem.inputs.items() if name not in problem.outputs}
    return {**inputs, **problem.outputs}


def signature(problem: Problem) -> list[JsonObject]:
    """For each argument, the keywords of its `portable.argument.Argument`."""
    fields: list[JsonObject] = []
    for name, spec in specs_of(problem).items():
        shape, strides = spec.storage_shape, _storage_strides(spec)
        fields.append(
            {
                "name": name,
                "type": spec.dtype.name,
                "shape": list(map(_stored, shape)),
                "strides": list(map(_stored, strides)),
                "read": name in problem.inputs,
                "written": name in problem.outputs,
                "default": _default_bits(spec),
                "loose": name.rstrip("0123456789") not in _EXACT_SHAPES and not spec.layout.blocks,
                "in_place": problem.inplace and not fields,
                "padded": prod(shape) != prod(spec.shape),
            }
        )
        if ranges := sizes.ranges_in([*shape, *strides]):
            fields[-1]["ranges"] = sizes.declaration(ranges)
        if isinstance(problem, Sparse) and name in problem.entries:
            fields[-1]["matrix"] = list(problem.matrix.shape)
    return fields


def _storage_strides(spec: TensorSpec) -> list[int]:
    strides, blocks = spec.layout.strides, tuple(size for _, size in spec.layout.blocks)
    if not blocks:
        return list(strides)
    return [*(strides[dim] for dim in spec.order), *Layout.dense(blocks).strides]


def _default_bits(spec: TensorSpec) -> int | None:
    if spec.default is None:
        return None
    return int(np.array(spec.default).astype(spec.dtype).view(f"u{spec.dtype.itemsize}"))


def _stored(size: int) -> int | str:
    return str(size) if isinstance(size, sizes.Size) else size
