"""OpenCL's command queues and buffers, and routines that run on them.

An address here is a buffer's handle above 64 bits of offset. runtime/c/opencl.h has the routine's.
"""

import ctypes
import threading
import weakref
from collections.abc import Sequence
from ctypes import c_size_t
from functools import cache, lru_cache
from typing import Self

from tilewright.problems.errors import DeviceError
from tilewright.runtime.device import DeviceRoutine
from tilewright.runtime.portable.library import Library
from tilewright.runtime.portable.memory import Array, address
from tilewright.targets.opencl import driver

_LEVELS, _OFFSET_BITS = 8, 48
_READ_WRITE, _PROFILED, _QUEUE_CONTEXT = 1, 2, 0x1090
_MOST_QUEUES = 16


class _Stream(ctypes.Structure):
    _fields_ = (
        ("queue", c_size_t),
        ("buffers", ctypes.POINTER(c_size_t)),
        ("scratch", c_size_t * _LEVELS),
        ("capacity", c_size_t * _LEVELS),
        ("depth", c_size_t),
        ("built", c_size_t),
        ("unload", c_size_t),
        ("message", ctypes.c_char * 2048),
    )


class Queue:
    """A reference to a command queue, with the scratch memory of the routines that run on it."""

    def __init__(self, handle: int) -> None:
        driver.call("clRetainCommandQueue", handle)
        self.context = driver.number("CommandQueue", handle, _QUEUE_CONTEXT)
        self.stream, self.turn = _Stream(handle), threading.Lock()
        weakref.finalize(self, _close, self.stream).atexit = False


queue_of = lru_cache(_MOST_QUEUES)(Queue)


@cache
def own_queue(ordinal: int) -> int:
    """A queue in a context of our own, on one of the host's devices."""
    device = driver.devices()[ordinal].handle
    context = driver.create("clCreateContext", None, 1, ctypes.byref(c_size_t(device)), None, None)
    return driver.create("clCreateCommandQueue", context, device, _PROFILED)


def _close(stream: _Stream) -> None:
    for buffer in filter(None, stream.scratch):
        driver.release("MemObject", buffer)
    driver.release("CommandQueue", stream.queue)


def address_in(buffer: int, offset: int = 0) -> int:
    return buffer << 64 | offset


class Buffer:
    """Bytes in the context of a queue, which is its `device` and its default stream. The driver
    frees them once this object is gone and the work that uses them has ended."""

    def __init__(self, size: int, device: int) -> None:
        self.size, self.device, self.queue = size, device, queue_of(device)
        flags = self.queue.context, _READ_WRITE, max(size, 1), None
        self._handle = driver.create("clCreateBuffer", *flags)
        self.address = address_in(self._handle)
        weakref.finalize(self, driver.release, "MemObject", self._handle).atexit = False

    def fill(self, source: int, stream: int = 0) -> Self:
        buffer, offset = divmod(source, address_in(1))
        self._enqueue("Copy", stream, buffer, self._handle, offset, 0, self.size)
        return self

    def upload(self, source: Array, stream: int = 0) -> Self:
        self._enqueue("Write", stream, self._handle, True, 0, self.size, address(source))
        return self

    def download(self, target: Array, stream: int = 0) -> None:
        self._enqueue("Read", stream, self._handle, True, 0, self.size, address(target))

    def _enqueue(self, verb: str, stream: int, *arguments: int) -> None:
        if self.size:
            driver.call(f"clEnqueue{verb}Buffer", stream or self.device, *arguments, 0, None, None)


class Launcher(DeviceRoutine):
    """Its stream is a command queue. What the driver builds for it is released with it."""

    def launch(self, addresses: Sequence[int], stream: int) -> None:
        places = [divmod(each, address_in(1)) for each in addresses]
        slots = enumerate(places, 1 + _LEVELS)
        table = [at | (slot << _OFFSET_BITS if buffer else 0) for slot, (buffer, at) in slots]
        queue = queue_of(stream)
        with queue.turn:
            queue.stream.buffers = (c_size_t * len(places))(*(buffer for buffer, _ in places))
            try:
                super().launch(table, ctypes.addressof(queue.stream))
            finally:
                if built := queue.stream.built:
                    arguments = self._library, queue.stream.unload, built
                    weakref.finalize(self, _unload, *arguments).atexit = False
                    queue.stream.built = 0

    def _fail(self, status: int, stream: int) -> None:
        raise DeviceError(_Stream.from_address(stream).message.decode(errors="replace"))


def _unload(library: Library, function: int, built: int) -> None:
    """The library holds the function."""
    ctypes.CFUNCTYPE(None, c_size_t)(function)(built)
