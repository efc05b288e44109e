"""Matmul in all its forms, and inner product."""

from collections.abc import Mapping
from math import prod

import numpy as np

from tilewright.kernels.reference.attributes import finished, plus
from tilewright.kernels.reference.bounds import Array, Bounds
from tilewright.kernels.reference.sums import contracted
from tilewright.problems.drivers.grouped import Grouped
from tilewright.problems.drivers.sparse import Sparse
from tilewright.problems.problem import Problem


def matmul(problem: Problem, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    k = inputs["src"].shape[-1]
    total = contracted(problem, inputs, np.matmul, k, summed_axes=([-1], [-2]))
    return {"dst": finished(problem, inputs, plus(total, inputs.get("bia")))}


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
    rows, k = problem.src.shape
    group = np.searchsorted(inputs["offsets"][:-1], np.arange(rows), "right")

    def multiply(src: Array, wei: Array) -> Array:
        return np.concatenate([src[group == g] @ weights for g, weights in enumerate(wei)])

    total = contracted(problem, inputs, multiply, k, summed_axes=([-1], [-2]))
    bias = inputs["bia"][group] if "bia" in inputs else None
    return {"dst": finished(problem, inputs, plus(total, bias))}


def sparse(problem: Sparse, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    """Only the k at which there is an entry count towards the error of a sum."""
    name, rows = problem.encoding.operand, problem.matrix.shape[0]
    count = inputs[f"{name}_count"].item()
    if problem.encoding.form == "csr":
        row = np.repeat(np.arange(rows), np.diff(inputs[f"{name}_indptr"]))
        col = inputs[f"{name}_indices"][:count]
    else:
        row, col = (inputs[f"{name}_{part}"][:count] for part in ("row", "col"))
    used, among = np.unique(col if name == "src" else row, return_inverse=True)
    if name == "src":
        src, wei = np.zeros((rows, len(used))), inputs["wei"][used]
        np.add.at(src, (row, among), inputs["src_data"][:count].astype(np.float64))
    else:
        src, wei = inputs["src"][:, used], np.zeros((len(used), problem.matrix.shape[1]))
        np.add.at(wei, (among, col), inputs["wei_data"][:count].astype(np.float64))
    return matmul(problem.dense, {**inputs, "src": src, "wei": wei})
