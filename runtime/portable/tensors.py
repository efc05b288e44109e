"""Element types, and other libraries' tensors seen as NumPy arrays."""

import ctypes
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any, TypeGuard

import numpy as np

from tilewright.problems.errors import InputError
from tilewright.runtime.portable.memory import LINE, Array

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


def spellings(type: str) -> tuple[str, ...]:
    """The types whose memory may be passed for this one. A boolean is a uint8 that holds 0 or 1."""
    return type, "bool" if type == "uint8" else CARRIERS.get(type, type)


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


def is_torch(value: object) -> TypeGuard[Any]:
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
    return (layouts, addresses) if all(addresses.values()) else ((), {})


def to_numpy(name: str, value: object) -> tuple[Array, str | None]:
    """A view of the tensor's memory, and the name of its type if that is only carried."""
    if isinstance(value, np.ndarray):
        return np.asarray(value), None
    try:
        if is_torch(value):
            return _from_torch(value)
        if hasattr(value, "__dlpack__"):
            producer = _Carried(value)
            return np.from_dlpack(producer), producer.type
    except (BufferError, RuntimeError, TypeError) as error:
        raise InputError(f"{name} must be a dense tensor in CPU memory: {error}") from None
    raise InputError(f"{name} is a {type(value).__name__}; pass a NumPy array or a DLPack tensor")


def new_torch(type: str, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """An uninitialised tensor in memory of PyTorch's own, which it can resize and share."""
    torch = sys.modules["torch"]
    dtype = getattr(torch, CARRIERS[type] if type in FOUR_BIT else type)
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def mark_written(tensors: Iterable[object]) -> None:
    """Raise the versions of PyTorch's among them, by which autograd knows that they changed."""
    for tensor in filter(is_torch, tensors):
        sys.modules["torch"].autograd.graph.increment_version(tensor)


def has_memory(tensor: Any) -> bool:
    """Whether a PyTorch tensor's storage holds its elements. Offloading resizes it to nothing."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
    enough = last * tensor.element_size() < tensor.untyped_storage().nbytes()
    return not tensor.numel() or bool(enough and tensor.data_ptr())


def _from_torch(tensor: Any) -> tuple[Array, str | None]:
    """By its address, since `Tensor.numpy` forbids resizing the storage from then on."""
    if not tensor.is_cpu or tensor.layout != sys.modules["torch"].strided:
        raise TypeError(f"it is {tensor.layout} on {tensor.device}")
    if tensor.is_neg():
        raise TypeError("it is negated lazily; call resolve_neg()")
    if not has_memory(tensor):
        raise TypeError("its storage does not hold its elements")
    type = str(tensor.dtype).removeprefix("torch.")
    dtype = np.dtype(CARRIERS.get(type, type))
    interface = {
        "version": 3,
        "data": (tensor.data_ptr() or LINE, False),  # An empty tensor has no address.
        "typestr": dtype.str,
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * dtype.itemsize for stride in tensor.stride()),
    }
    array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor))
    return array, type if type in CARRIERS else None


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
def _python_api(name: str, result: type | None, *more: type) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *more)((name, ctypes.pythonapi))
