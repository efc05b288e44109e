"""Proof that weights still hold the values that were packed.

PyTorch cannot give it. A version counter misses writes through `.data`, NumPy and pointers. So
does a storage's copy-on-write mark for pointers taken earlier, and a marked storage that is resized
fails an assertion at its next write. So whole pages are watched by the operating system, and the
bytes that share a page with other data are compared.
"""

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from mmap import PAGESIZE

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from tilewright.frontends.pytorch.pages import Pages, Span
from tilewright.problems.places import aligned
from tilewright.runtime.portable.memory import lasting
from tilewright.runtime.portable.tensors import has_memory

_LEAST_WATCHED = 4 * PAGESIZE
"""Fewer bytes are compared sooner than the system is asked about them."""


class Watch:
    """Watches tensors' memory from its making. It raises OSError if writes could go unseen.

    The methods take or assume tensors at the same addresses, which the caller keeps alive.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        if not all(tensor.is_cpu and not tensor.is_pinned() for tensor in tensors):
            raise OSError("a device may write to them")
        self._spans = [_span(tensor) for tensor in tensors]
        self._inner = [_whole_pages(*span) for span in self._spans]
        watched = [(start, end) for start, end in self._inner if start < end]
        self._pages = Pages(watched) if watched else None
        self._edges = self._edges_at([start for start, _ in self._spans])
        self._seen: list[bytes] = []

    def copies(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
        """What to pack: copies that no thread writes to, and that are the weights' values whenever
        `unchanged` holds. None if the weights have changed since the first copies were made."""
        # One mapping goes back to the system, where many blocks of the heap would not.
        offsets = [0, *accumulate(aligned(end - start) for start, end in self._spans)]
        block, copies = torch.from_numpy(lasting(offsets[-1])), []
        for tensor, (start, end), at in zip(tensors, self._spans, offsets, strict=False):
            ctypes.memmove(block.data_ptr() + at, start, end - start)
            elements = block[at : at + end - start].view(tensor.dtype)
            copies.append(elements.as_strided(tensor.shape, tensor.stride()))
        seen = list(map(bytes, self._edges_at([copy.data_ptr() for copy in copies])))
        self._seen = self._seen or seen
        return copies if seen == self._seen else None

    def unchanged(self) -> bool:
        if len(self._seen) < len(self._edges):
            return False
        same = all(map(bytes.startswith, self._seen, self._edges))  # `==` is slow for views.
        return same and (not self._pages or self._pages.unchanged())

    def _edges_at(self, addresses: Sequence[int]) -> list[memoryview]:
        """The bytes before and after each tensor's watched pages."""
        return [
            memoryview((ctypes.c_char * (b - a)).from_address(at + a - start))
            for at, (start, end), (low, high) in zip(
                addresses, self._spans, self._inner, strict=True
            )
            for a, b in ((start, low), (high, end))
            if a < b
        ]


def watch(tensors: Sequence[torch.Tensor]) -> Watch | None:
    """None if writes to them could go unseen."""
    with suppress(OSError):
        return Watch(tensors) if all(map(has_memory, tensors)) else None
    return None


def can_watch(device: torch.device) -> bool:
    """Whether writes to its ordinary tensors would be seen."""
    with unset_fake_temporarily():
        return device.type == "cpu" and bool(watch([torch.empty(_LEAST_WATCHED)]))


def _span(tensor: torch.Tensor) -> Span:
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    # `data_ptr` would copy a storage that is shared until its first write.
    start = torch._C._data_address(tensor) + int(tensor.storage_offset()) * tensor.element_size()
    return start, start + (last + 1) * tensor.element_size() * bool(tensor.numel())


def _whole_pages(start: int, end: int) -> Span:
    low, high = start + -start % PAGESIZE, end - end % PAGESIZE
    return (low, high) if high - low >= _LEAST_WATCHED else (end, end)
