"""A problem's arguments as plain data, which is all that a bundle knows of them."""

from math import prod

import numpy as np

from tilewright.problems.drivers.sparse import Sparse
from tilewright.problems.problem import Problem
from tilewright.problems.tensor import Layout, TensorSpec
from tilewright.runtime.portable.manifest import JsonObject

_EXACT_SHAPES = ("src", "wei", "dst", "query", "key", "value", "diff_src", "diff_wei", "diff_dst")


def specs_of(problem: Problem) -> dict[str, TensorSpec]:
    """Inputs, then outputs."""
    inputs = {name: spec for name, spec in problem.inputs.items() if name not in problem.outputs}
    return {**inputs, **problem.outputs}


def signature(problem: Problem, any_rows: bool = False) -> list[JsonObject]:
    """For each argument, the keywords of its `portable.argument.Argument`."""
    fields: list[JsonObject] = []
    for name, spec in specs_of(problem).items():
        strides, row_strides = _storage_strides(spec), None
        if any_rows and _follows_rows(problem, name, spec):
            strides, row_strides = _split_by_rows(spec)
        fields.append(
            {
                "name": name,
                "type": spec.dtype.name,
                "shape": list(spec.storage_shape),
                "strides": strides,
                "read": name in problem.inputs,
                "written": name in problem.outputs,
                "default": _default_bits(spec),
                "loose": name.rstrip("0123456789") not in _EXACT_SHAPES and not spec.layout.blocks,
                "row_strides": row_strides,
                "in_place": problem.inplace and not fields,
                "padded": prod(spec.storage_shape) > prod(spec.shape),
            }
        )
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


def _follows_rows(problem: Problem, name: str, spec: TensorSpec) -> bool:
    """Whether the argument has M rows, rather than K that happen to be as many, or a broadcast."""
    rows = problem.inputs["src"].shape[-2]
    if name in ("src", "dst"):
        return True
    return rows > 1 and not name.startswith("wei") and spec.shape[-2:-1] == (rows,)


def _split_by_rows(spec: TensorSpec) -> tuple[list[int], list[int]]:
    """Each stride as a constant and a multiple of M: those outside M grow with it."""
    rows, order, strides = max(spec.shape[-2], 1), spec.order, spec.layout.strides
    outside = order[: order.index(len(order) - 2)]
    return (
        [0 if dim in outside else stride for dim, stride in enumerate(strides)],
        [stride // rows if dim in outside else 0 for dim, stride in enumerate(strides)],
    )
