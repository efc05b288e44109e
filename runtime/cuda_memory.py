"""Device memory, and other libraries' tensors in it."""

import ctypes
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from tilewright.problems.errors import DeviceError
from tilewright.runtime.device import DeviceTensor
from tilewright.runtime.portable.memory import Array, address
from tilewright.runtime.portable.tensors import is_torch
from tilewright.targets.cuda import driver

_DLPACK_CUDA = 2
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_DLPACK_NAMES = {10: "float8_e4m3fn", 12: "float8_e5m2", 14: "float8_e8m0fnu"}
_DLPACK_DEFAULT_STREAM = 1


@cache
def _context(device: int) -> int:
    return driver.result("cuDevicePrimaryCtxRetain", device)


@contextmanager
def on(device: int) -> Iterator[None]:
    """Direct this thread's driver calls at a device."""
    driver.call("cuCtxPushCurrent_v2", _context(device))
    try:
        yield
    finally:
        driver.result("cuCtxPopCurrent_v2")


class DeviceMemory:
    """Bytes on a device, freed with this object. Where PyTorch already uses the GPU they come from
    its allocator, which neither waits for the device nor disturbs a graph's capture."""

    def __init__(self, size: int, device: int) -> None:
        self.size, self.device = size, device
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            self._tensor = torch.empty(size, dtype=torch.uint8, device=f"cuda:{device}")
            self.address: int = self._tensor.data_ptr()
        else:
            with on(device):
                self.address = driver.result("cuMemAlloc_v2", max(size, 1))
            weakref.finalize(self, _free, self.address, device).atexit = False

    def fill(self, source: int, stream: int = 0) -> "DeviceMemory":
        """Copy from a device address, in the stream's order."""
        with on(self.device):
            driver.call("cuMemcpyDtoDAsync_v2", self.address, source, self.size, stream)
        return self

    def upload(self, source: Array, stream: int = 0) -> "DeviceMemory":
        with on(self.device):
            driver.call("cuMemcpyHtoDAsync_v2", self.address, address(source), self.size, stream)
            driver.call("cuStreamSynchronize", stream)
        return self

    def download(self, target: Array, stream: int = 0) -> None:
        with on(self.device):
            driver.call("cuMemcpyDtoHAsync_v2", address(target), self.address, self.size, stream)
            driver.call("cuStreamSynchronize", stream)


def _free(start: int, device: int) -> None:
    with suppress(DeviceError), on(device):  # After a fault, there is nothing left to free.
        driver.call("cuMemFree_v2", start)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_of(value: object) -> int | None:
    """The GPU that holds a tensor, or None for anything else."""
    if is_torch(value):
        return int(value.get_device()) if value.is_cuda else None
    kind, device = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (0, 0)
    return int(device) if kind == _DLPACK_CUDA else None


def view_of(value: Any, stream: int) -> DeviceTensor:
    """A tensor on a GPU, ready for use on the stream."""
    if is_torch(value):
        type = str(value.dtype).removeprefix("torch.")
        return DeviceTensor(value.data_ptr(), type, tuple(value.shape), value.stride(), value)
    capsule = value.__dlpack__(stream=stream or _DLPACK_DEFAULT_STREAM)
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    shape, strides = tuple(tensor.shape[: tensor.ndim]), [1] * tensor.ndim
    for dim in reversed(range(tensor.ndim - 1)):
        strides[dim] = strides[dim + 1] * shape[dim + 1]
    type = _DLPACK_NAMES.get(tensor.code) or f"{_DLPACK_KINDS.get(tensor.code, '?')}{tensor.bits}"
    given = tensor.strides[: tensor.ndim] if tensor.strides else strides
    return DeviceTensor(tensor.data + tensor.byte_offset, type, shape, tuple(given), capsule)
