"""Element types, and other libraries' tensors seen as NumPy arrays."""

import ctypes
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from tilewright.deploy.portable.memory import Array
from tilewright.problems.errors import InputError

# The types that NumPy lacks, as ml_dtypes and PyTorch name them, and the integers that carry them.
CARRIERS = {
    "bfloat16": "uint16",
    "float8_e4m3fn": "uint8",
    "float8_e5m2": "uint8",
    "float8_e8m0fnu": "uint8",
    "float4_e2m1fn": "uint8",
    "int4": "int8",
    "uint4": "uint8",
}
FOUR_BIT = {"int4": (-8, 7), "uint4": (0, 15), "float4_e2m1fn": (0, 15)}
"""The range of the byte that carries one value."""

_DLPACK_CODES = {4: "bfloat16", 10: "float8_e4m3fn", 12: "float8_e5m2", 14: "float8_e8m0fnu"}
_DLPACK_UNSIGNED = 1
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}


@cache
def numpy_type(name: str) -> np.dtype[Any]:
    """The dtype of that name, or its carrier where ml_dtypes is not installed."""
    if name not in CARRIERS:
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        return np.dtype(CARRIERS[name])
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def is_torch(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def describe_torch(tensors: Mapping[str, Any]) -> tuple[tuple[object, ...], dict[str, int]]:
    """All that checks look at, and the addresses; both empty unless every tensor is PyTorch's."""
    layouts: tuple[object, ...] = ()
    addresses = {}
    try:
        for name, t in tensors.items():
            layouts += (name, t.shape, t.stride(), t.dtype, t.is_cpu, t.is_neg(), type(t))
            addresses[name] = t.data_ptr()
    except (AttributeError, RuntimeError):
        return (), {}
    return layouts, addresses


def to_numpy(name: str, value: Any) -> tuple[Array, str | None]:
    """A view of the tensor's memory, and the name of its type if that is only carried."""
    if isinstance(value, np.ndarray):
        return np.asarray(value), None
    try:
        if is_torch(value):
            return _from_torch(value.detach() if value.requires_grad else value)
        if hasattr(value, "__dlpack__"):
            producer = _Carried(value)
            return np.from_dlpack(producer), producer.type
    except (BufferError, RuntimeError, TypeError) as error:
        raise InputError(f"{name} must be a dense tensor in CPU memory: {error}") from None
    raise InputError(f"{name} is a {type(value).__name__}; pass a NumPy array or a DLPack tensor")


def to_torch(array: Array, type: str) -> Any:
    torch = sys.modules["torch"]
    if type not in CARRIERS:
        return torch.from_numpy(array)
    carried = torch.from_numpy(array.view(CARRIERS[type]))
    return carried if type in FOUR_BIT else carried.view(getattr(torch, type))


def _from_torch(tensor: Any) -> tuple[Array, str | None]:
    type = str(tensor.dtype).removeprefix("torch.")
    if type not in CARRIERS:
        return tensor.numpy(), None
    return tensor.view(getattr(sys.modules["torch"], CARRIERS[type])).numpy(), type


class _Carried:
    """A DLPack producer whose bf16 or fp8 is relabelled as unsigned, since NumPy refuses those."""

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.type: str | None = None

    def __dlpack__(self, /, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        label = _python_api("PyCapsule_GetName", ctypes.c_char_p)(capsule)
        tensor = _python_api("PyCapsule_GetPointer", ctypes.c_size_t, ctypes.c_char_p)
        code = ctypes.c_uint8.from_address(tensor(capsule, label) + _TYPE_CODE_OFFSETS[label])
        self.type = _DLPACK_CODES.get(code.value)
        if self.type:
            code.value = _DLPACK_UNSIGNED
        return capsule


@cache
def _python_api(name: str, result: Any, *more: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *more)((name, ctypes.pythonapi))
