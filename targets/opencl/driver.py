"""The system's OpenCL loader, opened at its first use, and the devices that it finds."""

import ctypes
import sys
from dataclasses import dataclass
from functools import cache

from tilewright.problems.errors import DeviceError, UnsupportedError

_INSTALL = (
    "install your GPU's OpenCL driver (on Debian, intel-opencl-icd, nvidia-opencl-icd or "
    "mesa-opencl-icd), or pocl-opencl-icd to run on the CPU"
)
_ALL_TYPES, _GPU, _MOST = 0xFFFFFFFF, 4, 64
_PLATFORM_NAME, _TYPE, _UNITS, _CACHE_BYTES = 0x902, 0x1000, 0x1002, 0x101E
_LOCAL_BYTES, _NAME, _EXTENSIONS, _SUB_GROUP_SIZES = 0x1023, 0x102B, 0x1030, 0x4108


@dataclass(frozen=True)
class Device:
    """`name` ends with its platform's. Its matrix units take sub-groups of `dpas_lanes`, or 0."""

    handle: int
    name: str
    is_gpu: bool
    units: int
    local_bytes: int
    cache_bytes: int
    dpas_lanes: int


@cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libOpenCL.so.1")
    except OSError:
        raise UnsupportedError(
            f"this host has no OpenCL loader (libOpenCL.so.1); {_INSTALL}"
        ) from None


def call(function: str, *arguments: object) -> None:
    """Integers are passed as 64 bits, so they may be handles and sizes."""
    _check(function, getattr(_library(), function)(*_wide(arguments)))


def create(function: str, *arguments: object) -> int:
    """The handle that a function returns. It reports errors through one more argument."""
    status, made = ctypes.c_int32(), _library()[function]
    made.restype = ctypes.c_size_t
    handle: int = made(*_wide(arguments), ctypes.byref(status))
    _check(function, status.value)
    return handle


def release(kind: str, handle: int) -> None:
    """Give up a reference, as by clReleaseMemObject. After a fault there is nothing to free."""
    getattr(_library(), f"clRelease{kind}")(ctypes.c_size_t(handle))


def info(kind: str, handle: int, key: int) -> bytes:
    """A property, as by clGetDeviceInfo."""
    call(f"clGet{kind}Info", handle, key, 0, None, ctypes.byref(size := ctypes.c_size_t()))
    value = ctypes.create_string_buffer(size.value)
    call(f"clGet{kind}Info", handle, key, size, value, None)
    return value.raw


def number(kind: str, handle: int, key: int) -> int:
    return int.from_bytes(info(kind, handle, key), sys.byteorder)


@cache
def devices() -> list[Device]:
    """Those of every platform, in the loader's order."""
    found = [
        _described(handle, _text("Platform", platform, _PLATFORM_NAME))
        for platform in _listed("clGetPlatformIDs")
        for handle in _listed("clGetDeviceIDs", platform, _ALL_TYPES)
    ]
    if not found:
        raise UnsupportedError(f"this host has no OpenCL platform with a device; {_INSTALL}")
    return found


def _listed(function: str, *arguments: int) -> list[int]:
    """Finding none is an error to OpenCL."""
    handles, count = (ctypes.c_size_t * _MOST)(), ctypes.c_uint32()
    failed = getattr(_library(), function)(*_wide(arguments), _MOST, handles, ctypes.byref(count))
    return [] if failed else list(handles[: count.value])


def _described(handle: int, platform: str) -> Device:
    lanes = 0
    if "cl_intel_subgroup_matrix_multiply_accumulate" in _text("Device", handle, _EXTENSIONS):
        lanes = min(memoryview(info("Device", handle, _SUB_GROUP_SIZES)).cast("P"))
    type, *sizes = (
        number("Device", handle, k) for k in (_TYPE, _UNITS, _LOCAL_BYTES, _CACHE_BYTES)
    )
    name, (units, local, cached) = f"{_text('Device', handle, _NAME)} ({platform})", sizes
    return Device(handle, name, bool(type & _GPU), units, local, cached, lanes)


def _text(kind: str, handle: int, key: int) -> str:
    return info(kind, handle, key).decode(errors="replace").strip("\0 ")


def _wide(arguments: tuple[object, ...]) -> list[object]:
    return [ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments]


def _check(function: str, status: int) -> None:
    if status:
        raise DeviceError(f"{function} failed with OpenCL error {status}")
