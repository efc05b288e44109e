"""Turning float weights into the integers, scales and zero points that a problem takes."""

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from tilewright.problems import Problem, parse
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError
from tilewright.runtime.portable.memory import Array


def quantize(problem: Problem | str, weights: ArrayLike) -> dict[str, Array]:
    """`wei`, `wei_scales` and any `wei_zero_points` for a problem, ready for `kernel.bind`.

    Each group is rounded to nearest over its own range, or over a range around zero where the
    problem has no zero points.
    """
    inputs = parse(problem).inputs
    if "wei_scales" not in inputs:
        raise InputError("the problem has no wei_scales; add --attr-scales=wei:per_oc or groups")
    spec, scale_spec, zero_spec = inputs["wei"], inputs["wei_scales"], inputs.get("wei_zero_points")
    values = np.asarray(weights).astype(np.float64)
    if values.shape != spec.shape:
        raise InputError(f"weights has shape {values.shape}; the problem's wei is {spec.shape}")
    if not np.isfinite(values).all():
        raise InputError("weights holds NaN or infinity, which no scale can represent")
    if zero_spec and zero_spec.shape != scale_spec.shape:
        raise InputError(
            f"wei_zero_points {zero_spec.shape} and wei_scales {scale_spec.shape} "
            "need the same groups"
        )
    least, greatest = _range(spec.type)
    if least == 0 and not zero_spec:
        raise InputError(f"{spec.type} weights need zero points; add --attr-zero-points=wei:...")

    # Each dimension becomes two: which group, and where within it.
    pairs = [
        n
        for size, count in zip(spec.shape, scale_spec.shape, strict=True)
        for n in (count, size // count)
    ]
    groups, within = values.reshape(pairs), tuple(range(1, len(pairs), 2))
    low = groups.min(within, keepdims=True, initial=0)
    high = groups.max(within, keepdims=True, initial=0)
    step = (high - low) / (greatest - least) if zero_spec else np.maximum(high, -low) / greatest
    scales = _at_least(np.where(step > 0, step, 1), scale_spec.type)
    codes, result = groups / scales, {"wei_scales": scales}
    if zero_spec:
        zeros = np.clip(np.rint(least - low / scales), *zero_spec.type.limits)
        codes, result["wei_zero_points"] = codes + zeros, zeros
    result["wei"] = np.clip(np.rint(codes) if spec.type.is_integer else codes, least, greatest)
    return {
        n: array.reshape(inputs[n].shape).astype(inputs[n].dtype) for n, array in result.items()
    }


def _range(type: DType) -> tuple[float, float]:
    if type.is_integer:
        return type.limits
    greatest = float(ml_dtypes.finfo(type.numpy).max)
    return -greatest, greatest


def _at_least(values: Array, type: DType) -> Array:
    """Each value rounded up to the type, so that no weight is clipped for a scale's rounding."""
    stored = values.astype(np.float32).astype(type.numpy)
    bits = stored.view(f"u{stored.itemsize}")
    bits += stored.astype(np.float64) < values
    return stored.astype(np.float64)
