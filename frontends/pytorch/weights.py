"""Noticing that weights have changed since they were packed.

A tensor's version counter misses writes through `.data`. Its storage's copy-on-write mark does
not: any access for writing clears it, at no cost while no other tensor shares the memory.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

_is_marked, _address = torch._C._is_cow_tensor, torch._C._data_address
_writes: Counter[int] = Counter()
"""How often the storage at an address was found written. Several graphs may watch one."""


def places(tensors: Sequence[Any]) -> tuple[int, ...]:
    """Where they lie, found without clearing their marks."""
    return (*map(_address, tensors), *map(torch.Tensor.storage_offset, tensors))


def state(tensors: Sequence[Any], where: Sequence[int]) -> tuple[int, ...] | None:
    """Stays the same for as long as their values do. None if they are not being watched."""
    return tuple(map(_writes.__getitem__, where)) if all(map(_is_marked, tensors)) else None


@contextmanager
def reading(tensors: Sequence[Any]) -> Iterator[None]:
    """Pack them within this, which does not count as a write. After it they are watched."""
    for tensor in tensors:
        if not _is_marked(tensor):
            _mark(tensor)
            _writes[_address(tensor)] += 1
    try:
        yield
    finally:
        for tensor in tensors:
            _mark(tensor)


def _mark(tensor: Any) -> None:
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:  # Memory that PyTorch does not own, such as a mapped file, takes no mark.
        tensor.data = tensor.data.clone()
        torch._lazy_clone(tensor)
