"""Memory for one argument that shows up a kernel which strays from the tensor."""

import ctypes
import mmap
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.kernels.bounds import Array
from tilewright.problems.tensor import TensorSpec

NAN_BYTE = 0xFF
"""Repeated, it is NaN in every float type that has one."""

_MARGIN = 256
_HUGE_PAGES_FROM = 4 << 20  # As NumPy allocates.
_PROT_NONE = 0

_libc = ctypes.CDLL(None, use_errno=True)


class Buffer:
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
        return self.memory[self.start : self.start + self.spec.nbytes]

    def replica(self) -> "Buffer":
        other = Buffer(self.spec, 0, guarded=False)
        other.memory[:], other.start = self.memory, self.start
        return other

    def freeze(self) -> None:
        """Make any later write a fault."""
        _protect(self.memory, mmap.PROT_READ)
        self.memory.flags.writeable = False

    def read(self) -> Array:
        """The values, in their logical shape. A view, where the layout allows."""
        return _load(self.spec, self.data)

    def write(self, values: Array) -> None:
        """Store values of the logical shape, and zeros in the padding of blocks."""
        _store(self.spec, self.data, values)

    def strayed_from(self, before: Array) -> bool:
        """Whether anything but the tensor's elements differs from an earlier copy of `memory`."""
        end = self.start + self.spec.nbytes
        if self.spec.nbytes * 8 == prod(self.spec.shape) * self.spec.type.bits:
            outside = slice(self.start), slice(end, None)
            return not all(np.array_equal(self.memory[part], before[part]) for part in outside)
        allowed = before.copy()
        _store(self.spec, allowed[self.start : end], self.read())
        if self.spec.type.bits == 4 and self.spec.span % 2:  # The last byte's spare half is free.
            allowed[end - 1] = self.memory[end - 1]
        return not np.array_equal(self.memory, allowed)


def _extent(memory: Array) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(memory.size)


def _protect(memory: Array, protection: int) -> None:
    if _libc.mprotect(*_extent(memory), protection):
        raise OSError(ctypes.get_errno(), "mprotect failed")


def _elements(spec: TensorSpec, data: Array) -> Array:
    if spec.type.bits == 4:
        data = np.stack([data & 15, data >> 4], axis=-1).ravel()
    return data.view(f"u{spec.dtype.itemsize}")


def _blocked_view(spec: TensorSpec, elements: Array) -> Array:
    """An axis for each dimension, followed by one for each of that dimension's blocks."""
    blocks = spec.layout.blocks
    axes = []
    for dim, count in enumerate(spec.outer_shape):
        axes.append((count, spec.layout.strides[dim]))
        for i, (blocked, size) in enumerate(blocks):
            if blocked == dim:
                axes.append((size, prod(inner for _, inner in blocks[i + 1 :])))
    strides = [stride * elements.itemsize for _, stride in axes]
    return as_strided(elements, [size for size, _ in axes], strides)


def _padded_shape(spec: TensorSpec) -> list[int]:
    return [count * spec.layout.block(dim) for dim, count in enumerate(spec.outer_shape)]


def _load(spec: TensorSpec, data: Array) -> Array:
    padded = _blocked_view(spec, _elements(spec, data)).reshape(_padded_shape(spec))
    inside: Any = (*map(slice, spec.shape), ...)
    values: Array = padded[inside].view(spec.dtype)
    return values


def _store(spec: TensorSpec, data: Array, values: Array) -> None:
    elements = _elements(spec, data)
    bits = values.view(elements.dtype)
    if spec.layout.blocks:
        widths = zip(_padded_shape(spec), spec.shape, strict=True)
        bits = np.pad(bits, [(0, padded - size) for padded, size in widths])
    view = _blocked_view(spec, elements)
    view[...] = bits.reshape(view.shape)
    if spec.type.bits == 4:
        data[:] = elements[::2] & 15 | elements[1::2] << 4
