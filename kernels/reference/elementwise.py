"""The primitives that map or move single elements."""

from collections.abc import Mapping

import numpy as np

from tilewright.kernels.reference.activations import activated
from tilewright.kernels.reference.attributes import (
    BINARY,
    apply_binary,
    apply_prelu,
    dequantized,
    finished,
    plus,
    spread,
)
from tilewright.kernels.reference.bounds import EPSILON, TINY, Array, Bounds, in_single, wide
from tilewright.problems.attributes import SumOp
from tilewright.problems.drivers.binary import Binary
from tilewright.problems.drivers.concat import Concat
from tilewright.problems.drivers.eltwise import Eltwise
from tilewright.problems.drivers.prelu import PRelu
from tilewright.problems.drivers.reorder import Reorder
from tilewright.problems.drivers.shuffle import Shuffle
from tilewright.problems.drivers.sum import Sum


def eltwise(problem: Eltwise, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    src = Bounds.around(inputs["src"].astype(np.float32).astype(np.float64))
    value = activated(src, problem.alg, problem.alpha, problem.beta)
    return {"dst": finished(problem, inputs, value)}


def binary(problem: Binary, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    type = np.float64 if problem.needs_doubles else np.float32
    x, y = (
        wide(inputs[name].astype(type) * inputs.get(f"{name}_scales", np.ones(1)).astype(type))
        for name in ("src0", "src1")
    )
    if problem.alg == "select":
        value = np.where(inputs["src2"] != 0, x, y)
    else:
        value = wide(BINARY[problem.alg](x, y).astype(type))
    error: Array | float = 0.0
    if problem.attributes.scales and problem.alg in ("add", "sub"):  # a product may stay unrounded
        error = 3 * EPSILON * (np.abs(x) + np.abs(y)) + TINY
    elif problem.attributes.post_ops and problem.alg == "mul":
        error = EPSILON * np.abs(value) + TINY
    return {"dst": finished(problem, inputs, Bounds.around(value, error))}


def prelu(problem: PRelu, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    src, wei = (in_single(Bounds.around(inputs[name])) for name in ("src", "wei"))
    return {"dst": apply_prelu(src, wei.value)}


def concat(problem: Concat, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    parts = [dequantized(inputs, f"src{i}") for i in range(len(problem.sources))]
    exact = not problem.attributes.scales and len({spec.type for spec in problem.sources}) == 1
    return {"dst": Bounds.around(np.concatenate(parts, problem.axis)).widened(0 if exact else 2)}


def shuffle(problem: Shuffle, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    shape, axis = problem.src.shape, problem.axis
    matrix = (*shape[:axis], shape[axis] // problem.group, problem.group, *shape[axis + 1 :])
    transposed = wide(inputs["src"]).reshape(matrix).swapaxes(axis, axis + 1)
    return {"dst": Bounds.around(transposed.reshape(shape))}


def reorder(problem: Reorder, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    shape, exact = problem.dst.shape, set(inputs) == {"src"}
    x = Bounds.around(dequantized(inputs, "src")).widened(0 if exact else 3, 2.0**-149)
    zero = spread(inputs["dst_zero_points"], shape) if "dst_zero_points" in inputs else None
    for op in problem.attributes.post_ops:
        assert isinstance(op, SumOp)
        old = wide(inputs["dst"]) - (0 if zero is None else zero)
        x = plus(x, float(np.float32(op.scale)) * old).widened(1, 2.0**-23 * np.abs(old))
    if "dst_scales" in inputs:
        x = apply_binary("div", x, spread(inputs["dst_scales"], shape))
    outputs = {"dst": (x := plus(x, zero))}
    for name, _ in problem.compensations:
        quantized = (np.clip(np.rint(v), -128, 127) for v in (x.value, x.high, x.low))
        dims = tuple(d for d, size in enumerate(problem.outputs[name].shape) if size == 1)
        factor = -128 if name == "s8s8_comp" else -1
        outputs[name] = Bounds(*(factor * v.sum(dims, keepdims=True) for v in quantized))
    return outputs


def weighted_sum(problem: Sum, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    terms = np.stack([dequantized(inputs, f"src{i}") for i in range(len(problem.sources))])
    return {"dst": Bounds.around(terms.sum(0), (len(terms) + 1) * EPSILON * np.abs(terms).sum(0))}
