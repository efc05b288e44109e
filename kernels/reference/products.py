"""Matmul in all its forms, and inner product."""

from collections.abc import Callable, Mapping
from math import prod

import numpy as np

from tilewright.kernels.reference.attributes import finished, plus
from tilewright.kernels.reference.bounds import Array, Bounds
from tilewright.kernels.reference.sums import contracted
from tilewright.problems.drivers.grouped import Grouped
from tilewright.problems.drivers.sparse import Sparse
from tilewright.problems.problem import Problem

_DENSE_AT_ONCE = 1 << 21


def matmul(problem: Problem, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    return _gated(problem, inputs, np.matmul, inputs.get("bia"))


def _gated(
    problem: Problem,
    inputs: Mapping[str, Array],
    multiply: Callable[[Array, Array], Array],
    bias: Array | None,
) -> dict[str, Bounds]:
    """The product, finished with that of the gate's weights if there are any."""
    k, axes = inputs["src"].shape[-1], ([-1], [-2])
    total, *gate = (
        contracted(problem, {**inputs, "wei": inputs[name]}, multiply, k, axes)
        for name in ("wei", "gate")
        if name in inputs
    )
    return {"dst": finished(problem, inputs, plus(total, bias), *gate)}


def ip(problem: Problem, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    shape = problem.inputs["src"].shape
    features = list(range(1, len(shape)))

    def multiply(src: Array, wei: Array) -> Array:
        return np.tensordot(src, wei, (features, features))

    total = contracted(problem, inputs, multiply, prod(shape[1:]), (features, features))
    return {"dst": finished(problem, inputs, plus(total, inputs.get("bia")))}


def brgemm(problem: Problem, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    blocks, _, k = problem.inputs["src"].shape
    axes = [0, 2], [0, 1]

    def multiply(src: Array, wei: Array) -> Array:
        return np.tensordot(src, wei, axes)

    total = contracted(problem, inputs, multiply, blocks * k, axes)
    return {"dst": finished(problem, inputs, plus(total, inputs.get("bia")))}


def grouped(problem: Grouped, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    rows = problem.src.shape[0]
    group = np.searchsorted(inputs["offsets"][:-1], np.arange(rows), "right")

    def multiply(src: Array, wei: Array) -> Array:
        return np.concatenate([src[group == g] @ weights for g, weights in enumerate(wei)])

    return _gated(problem, inputs, multiply, inputs["bia"][group] if "bia" in inputs else None)


def sparse(problem: Sparse, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    """The operand is made dense a few rows at a time. Only the k that have entries count."""
    name, (height, width) = problem.encoding.operand, problem.matrix.shape
    count = inputs[f"{name}_count"].item()
    columns = inputs[f"{name}_indices" if problem.encoding.form == "csr" else f"{name}_col"][:count]
    if (starts := inputs.get(f"{name}_indptr")) is None:
        starts = inputs[f"{name}_row"][:count].searchsorted(np.arange(height + 1, dtype=np.int32))
    used = np.diff(starts) > 0
    if name == "src":
        used = np.zeros(width, bool)
        used[columns] = True

    def multiply(src: Array, wei: Array) -> Array:
        result = np.zeros(problem.dense.dst.shape)
        step = max(1, _DENSE_AT_ONCE // max(1, min(width, count)))
        for first in range(0, height, step):
            ends = starts[first : first + step + 1]
            entries, (rows,) = slice(ends[0], ends[-1]), np.nonzero(lengths := np.diff(ends))
            kept, among = np.unique(columns[entries], return_inverse=True)
            block = np.zeros((len(rows), len(kept)))
            at = np.repeat(np.arange(len(rows)), lengths[rows]), among
            np.add.at(block, at, (src if name == "src" else wei)[entries])
            if name == "src":
                result[first + rows] = block @ wei[kept]
            else:
                result[:, kept] += src[:, first + rows] @ block
        return result

    operands = {**inputs, name: inputs[f"{name}_data"]}
    total = contracted(problem.dense, operands, multiply, int(used.sum()), ((), ()))
    return {"dst": finished(problem.dense, inputs, plus(total, inputs.get("bia")))}
