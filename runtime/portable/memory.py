"""Aligned buffers, and the addresses of arrays."""

import contextlib
import mmap
from ctypes import c_size_t, memmove
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

LINE = 64
HUGE_PAGE = 2 << 20

_DATA_FIELD = object.__basicsize__
_word_at = c_size_t.from_address


def address(array: Array) -> int:
    """`array.ctypes.data` in a tenth of the time: NumPy's ABI puts it first in the object."""
    return _word_at(id(array) + _DATA_FIELD).value


def aligned(size: int) -> Array:
    """Uninitialised bytes that start on a cache line."""
    raw = np.empty(size + LINE, np.uint8)
    start = -address(raw) % LINE
    return raw[start : start + size]


def lasting(size: int) -> Array:
    """Aligned bytes for data that is read many times: on huge pages, where they get half full."""
    huge = (size + HUGE_PAGE // 2) // HUGE_PAGE * HUGE_PAGE
    if not huge:
        return aligned(size)
    pages = mmap.mmap(-1, max(size, huge) + HUGE_PAGE, mmap.MAP_PRIVATE)
    raw = np.frombuffer(pages, np.uint8)
    start = -address(raw) % HUGE_PAGE
    with contextlib.suppress(OSError):  # Linux may be built without huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE, start, huge)
    return raw[start : start + size]


def duplicate(source: int, size: int) -> Array:
    """A lasting copy of the bytes at an address."""
    copy = lasting(size)
    memmove(address(copy), source, size)
    return copy
