"""NVIDIA's driver, opened at its first use."""

import ctypes
from contextlib import suppress
from functools import cache

from tilewright.problems.errors import DeviceError, UnsupportedError


@cache
def _library() -> ctypes.CDLL | str:
    """The driver, or why there is none to use."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "this host has no NVIDIA driver (libcuda.so.1)"
    status = library.cuInit(0)
    return (
        f"the NVIDIA driver finds no usable GPU ({_name(library, status)})" if status else library
    )


def refusal() -> str | None:
    library = _library()
    return library if isinstance(library, str) else None


def _opened() -> ctypes.CDLL:
    if isinstance(library := _library(), str):
        raise UnsupportedError(f"cannot run target cuda: {library}")
    return library


def check(status: int, doing: str) -> None:
    if status:
        raise DeviceError(f"{doing} failed: {_name(_opened(), status)}")


def call(function: str, *arguments: object) -> None:
    """Integers are passed as 64 bits, so they may be addresses, handles and sizes."""
    wide = (ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments)
    check(getattr(_opened(), function)(*wide), function)


def result(function: str, *arguments: object) -> int:
    """What a function stores through its first argument."""
    stored = ctypes.c_uint64()
    call(function, ctypes.byref(stored), *arguments)
    return stored.value


def release(function: str, handle: int) -> None:
    """Free something. After a fault that fails, but there is then nothing left to free."""
    with suppress(DeviceError):
        call(function, handle)


def current_device() -> int:
    """The one that this thread last used, or else the first."""
    return result("cuCtxGetDevice") if result("cuCtxGetCurrent") else 0


def _name(library: ctypes.CDLL, status: int) -> str:
    name = ctypes.c_char_p()
    library.cuGetErrorName(status, ctypes.byref(name))
    return name.value.decode() if name.value else f"error {status}"
