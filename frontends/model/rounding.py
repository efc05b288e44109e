"""Rounding a matrix of weights to integers and scales, a block of rows at a time."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.problems.dtypes import DType

Array: TypeAlias = NDArray[Any]
GROUP = 32
"""How many 4-bit weights share a scale."""
_BLOCK = 1 << 17


def to_int8(rows: Array) -> tuple[Array, Array]:
    """s8 values from -127 to 127, and a column of f32 scales."""

    def rounded(x: Array) -> tuple[Array, Array]:
        scales = np.abs(x).max(1, keepdims=True) / 127
        return _steps(x, scales, -127, 127).astype(np.int8), scales

    return _by_blocks(rounded, rows)


def to_int4(rows: Array) -> tuple[Array, Array]:
    """s4 values, held as s8, and a bf16 scale for each group of a row.

    A group's value of greatest magnitude becomes -8, whatever its sign, so all 16 steps are of use.
    The scale is then fitted to those steps by least squares.
    """

    def rounded(block: Array) -> tuple[Array, Array]:
        x = block.reshape(-1, GROUP)
        first = _steps(x, np.take_along_axis(x, np.abs(x).argmax(1)[:, None], 1) / -8, -8, 7)
        fit = np.einsum("ij,ij->i", x, first) / np.maximum(np.einsum("ij,ij->i", first, first), 1)
        scales = fit.astype(DType.BF16.numpy)[:, None]
        values = _steps(x, scales.astype(np.float32), -8, 7).astype(np.int8)
        return values.reshape(block.shape), scales.reshape(len(block), -1)

    return _by_blocks(rounded, rows)


def _steps(x: Array, scales: Array, least: int, greatest: int) -> Array:
    steps: Array = np.rint(x / np.where(scales == 0, 1, scales))
    return np.clip(steps, least, greatest, out=steps)


def _by_blocks(rounded: Callable[[Array], tuple[Array, Array]], rows: Array) -> tuple[Array, Array]:
    """A weight that is not finite leaves its scale so, and then shows in the results."""
    step = max(16, _BLOCK // rows.shape[1])
    blocks = (
        np.ascontiguousarray(rows[i : i + step], np.float32) for i in range(0, len(rows), step)
    )
    with np.errstate(invalid="ignore"):
        values, scales = zip(*map(rounded, blocks), strict=True)
    return np.concatenate(values), np.concatenate(scales)
