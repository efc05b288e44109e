"""Memory for one argument that shows up a kernel which strays from the tensor."""

import copy
import ctypes
import mmap
from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.kernels.reference.bounds import Array
from tilewright.kernels.reference.pieces import Box, shape_of
from tilewright.problems.tensor import Shape, TensorSpec

NAN_BYTE = 0xFF
"""Repeated, it is NaN in every float type that has one."""

_MARGIN = 256
_BLOCK = 1 << 20
_HUGE_PAGES_FROM = 4 << 20  # As NumPy allocates.
_PROT_NONE = 0

_libc = ctypes.CDLL(None, use_errno=True)


class GuardedBuffer:
    """A tensor in its layout, between two unmapped pages. All around it is `filler`.

    It starts at `memory[start]`, on a cache line; if `guarded`, it ends at the unmapped page.
    """

    def __init__(self, spec: TensorSpec, filler: int, guarded: bool) -> None:
        page = mmap.PAGESIZE
        size = -(-(spec.nbytes + 2 * _MARGIN) // page) * page
        mapping = mmap.mmap(-1, size + 2 * page, flags=mmap.MAP_PRIVATE)
        if size >= _HUGE_PAGES_FROM:
            _libc.madvise(*_extent(np.frombuffer(mapping, np.uint8)), mmap.MADV_HUGEPAGE)
        pages = np.frombuffer(mapping, np.uint8)
        _protect(pages[:page], _PROT_NONE)
        _protect(pages[-page:], _PROT_NONE)
        self.spec = spec
        self.memory: Array = pages[page:-page]
        self.memory[:] = filler
        self.start = size - spec.nbytes if guarded else _MARGIN

    @property
    def address(self) -> int:
        return int(self.memory.ctypes.data) + self.start

    @property
    def data(self) -> Array:
        """The tensor's bytes, gaps included."""
        return self.memory[self._inside]

    def replica(self) -> "GuardedBuffer":
        other = GuardedBuffer(self.spec, 0, guarded=False)
        other.memory[:], other.start = self.memory, self.start
        return other

    def freeze(self) -> None:
        """Make any later write a fault."""
        _protect(self.memory, mmap.PROT_READ)
        self.memory.flags.writeable = False

    def read(self, box: Box | None = None, memory: Array | None = None) -> Array:
        """The values, or a box of them, here or in a copy of `memory`. A view, where it can be."""
        spec, data = self.spec, (self.memory if memory is None else memory)[self._inside]
        box = box or _whole(spec)
        if _is_strided(spec):
            return _strided(spec, data, box).view(spec.dtype)
        bits = np.empty(shape_of(box), _bits(spec))
        for part in blocks(bits.shape):
            at = _offsets(spec, part, box)
            four_bit = spec.type.bits == 4
            bits[part] = (
                data[at >> 1] >> 4 * (at & 1) & 15 if four_bit else data.view(bits.dtype)[at]
            )
        return bits.view(spec.dtype)

    def write(self, values: Array, box: Box | None = None) -> None:
        """Store the values, or a box of them, and zeros in the padding of blocks beyond them."""
        spec, data, bits = self.spec, self.data, values.view(_bits(self.spec))
        box = box or _whole(spec)
        bits = bits if bits.shape == shape_of(box) else bits.reshape(shape_of(box))
        if _is_strided(spec):
            _strided(spec, data, box)[...] = bits
            return
        ends = enumerate(zip(box, spec.shape, strict=True))
        widths = [(0, -size % spec.layout.block(d) * (s.stop == size)) for d, (s, size) in ends]
        bits = np.pad(bits, widths) if spec.layout.blocks else bits
        for part in blocks(bits.shape):
            at = _offsets(spec, part, box)
            if spec.type.bits != 4:
                data.view(bits.dtype)[at] = bits[part]
                continue
            for half in (0, 1):
                byte = at[chosen := at & 1 == half] >> 1
                data[byte] = data[byte] & 0xF0 >> 4 * half | (bits[part][chosen] & 15) << 4 * half

    def strayed_from(self, before: Array) -> bool:
        """Whether anything but the tensor's elements differs from an earlier copy of `memory`."""
        spec, outside = self.spec, (slice(self.start), slice(self._inside.stop, None))
        if not all(np.array_equal(self.memory[part], before[part]) for part in outside):
            return True
        if spec.span == prod(spec.shape):
            return False
        span = copy.copy(self)  # It has the gaps among its elements.
        span.spec = TensorSpec.plain((spec.span,), spec.type)
        return span._changes(before) > self._changes(before)

    @property
    def _inside(self) -> slice:
        return slice(self.start, self.start + self.spec.nbytes)

    def _changes(self, before: Array) -> int:
        type, boxes = _bits(self.spec), blocks(self.spec.shape, self.spec.order)
        changed = (self.read(box).view(type) != self.read(box, before).view(type) for box in boxes)
        return sum(int(np.count_nonzero(each)) for each in changed)


def blocks(shape: Shape, order: Sequence[int] | None = None) -> Iterator[Box]:
    """Small boxes that cover a shape, each as whole as it can be along the last of `order`."""
    steps, budget = list(shape), _BLOCK
    for dim in reversed(order or range(len(shape))):
        steps[dim] = max(1, min(shape[dim], budget))
        budget //= steps[dim]
    sides = (
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, steps, strict=True)
    )
    return product(*sides)


def _extent(memory: Array) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(memory.size)


def _protect(memory: Array, protection: int) -> None:
    if _libc.mprotect(*_extent(memory), protection):
        raise OSError(ctypes.get_errno(), "mprotect failed")


def _whole(spec: TensorSpec) -> Box:
    return tuple(slice(0, size) for size in spec.shape)


def _bits(spec: TensorSpec) -> str:
    return f"u{spec.dtype.itemsize}"


def _is_strided(spec: TensorSpec) -> bool:
    return not spec.layout.blocks and spec.type.bits != 4


def _strided(spec: TensorSpec, data: Array, box: Box) -> Array:
    strides = [stride * spec.dtype.itemsize for stride in spec.layout.strides]
    inside: Any = (*box, ...)
    values: Array = as_strided(data.view(_bits(spec)), spec.shape, strides)[inside]
    return values


def _offsets(spec: TensorSpec, part: Box, box: Box) -> Array:
    """Where the elements of a part of a box lie."""
    sides = (np.arange(p.start, p.stop) + b.start for p, b in zip(part, box, strict=True))
    return np.asarray(spec.layout.offset(np.ix_(*sides)))
