"""A kernel argument: its logical shape, element type and place in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from tilewright.problems.dtypes import DType
from tilewright.problems.sizes import Size, generic

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """Strides in elements, and inner blocks as (dimension, size), outermost first.

    The stride of a blocked dimension steps over one whole block, as in oneDNN.
    """

    strides: tuple[int, ...]
    blocks: tuple[tuple[int, int], ...] = ()

    @classmethod
    def dense(
        cls,
        shape: Shape,
        order: Sequence[int] | None = None,
        blocks: tuple[tuple[int, int], ...] = (),
    ) -> "Layout":
        """A layout without gaps; `order` lists dimensions outermost first (default row-major)."""
        strides = [0] * len(shape)
        step = prod(size for _, size in blocks)
        for dim in reversed(range(len(shape)) if order is None else order):
            strides[dim] = step
            count = -(-shape[dim] // prod(size for d, size in blocks if d == dim))
            step *= count or 1
        return cls(tuple(strides), blocks)

    def block(self, dim: int) -> int:
        return prod(size for d, size in self.blocks if d == dim)

    def offset(self, index: Sequence[Any]) -> Any:
        """Where an element lies. Indices may be integers, arrays or symbolic expressions."""
        index, offset, step = list(index), 0, 1
        for dim, size in reversed(self.blocks):
            offset = offset + index[dim] % size * step
            index[dim] = index[dim] // size
            step *= size
        return sum((i * stride for i, stride in zip(index, self.strides, strict=True)), offset)


@dataclass(frozen=True)
class TensorSpec:
    """One argument. `default` fills a scale or zero point that the caller leaves out."""

    shape: Shape
    type: DType
    layout: Layout
    default: float | None = None

    @classmethod
    def plain(cls, shape: Shape, type: DType, default: float | None = None) -> "TensorSpec":
        return cls(shape, type, Layout.dense(shape), default)

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self.type.numpy

    @property
    def order(self) -> tuple[int, ...]:
        """Dimensions from outermost to innermost in memory."""
        outer, strides = self.outer_shape, list(map(generic, self.layout.strides))
        return tuple(sorted(range(len(outer)), key=lambda d: (-strides[d], outer[d] in (0, 1))))

    @property
    def outer_shape(self) -> Shape:
        """How many blocks each dimension has."""
        return tuple(-(-size // self.layout.block(d)) for d, size in enumerate(self.shape))

    @property
    def storage_shape(self) -> Shape:
        """The shape of the physical array of a blocked tensor; otherwise the logical shape."""
        if not self.layout.blocks:
            return self.shape
        return (*(self.outer_shape[d] for d in self.order), *(s for _, s in self.layout.blocks))

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps and block padding included."""
        if 0 in self.shape:
            return 0
        padded = (count * self.layout.block(d) for d, count in enumerate(self.outer_shape))
        last = self.layout.offset([size - 1 for size in padded])
        return (last if isinstance(last, Size) else int(last)) + 1

    @property
    def nbytes(self) -> int:
        return -(-self.span * self.type.bits // 8)
