"""One argument of a kernel: what may be passed for it, and how that becomes its memory."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from tilewright.problems import sizes
from tilewright.problems.errors import InputError
from tilewright.runtime.portable.memory import LINE, Array, address
from tilewright.runtime.portable.tensors import (
    CARRIERS,
    FOUR_BIT,
    new_torch,
    numpy_type,
    spellings,
    to_numpy,
)

_SMALL = 1024  # Bytes for which aligning takes longer than it saves.


class Argument:
    """A tensor as the caller sees it, so a blocked one has the shape of its physical array.

    `type` is NumPy's name and `strides` count elements. `default` is the bit pattern that fills
    an argument left out. A `loose` shape may differ by dimensions of size 1. With `ranges`,
    as `--size` declares them, the shape and strides may spell sizes, and `at` gives one call's.
    The output may be the very memory of an `in_place` input. Blocks may leave it `padded`.
    One that lists the entries of a sparse `matrix`, of that shape, has any length and no `nbytes`.
    """

    def __init__(
        self,
        name: str,
        type: str,
        shape: Sequence[int | str],
        strides: Sequence[int | str],
        read: bool = True,
        written: bool = False,
        default: int | None = None,
        loose: bool = False,
        ranges: str = "",
        in_place: bool = False,
        padded: bool = False,
        matrix: Sequence[int] = (),
    ) -> None:
        self.name, self.type, self.ranges = name, type, sizes.declared(ranges) if ranges else {}
        self.shape, self.strides = (
            tuple(sizes.read(n, self.ranges) if isinstance(n, str) else n for n in each)
            for each in (shape, strides)
        )
        self.read, self.written, self.default, self.loose = read, written, default, loose
        self.in_place, self._padded = in_place, padded
        self.dtype = numpy_type(type)
        self.four_bit = type in FOUR_BIT
        self._zeroed = padded or self.four_bit
        self._itemsize = self.dtype.itemsize
        self._byte_strides = tuple(stride * self._itemsize for stride in self.strides)
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        self._span = 0 if 0 in shape else last + 1
        self.nbytes = (self._span + 1) // 2 if self.four_bit else self._span * self._itemsize
        self.matrix = tuple(matrix)
        if matrix:
            self.nbytes = 0

    def at(self, values: Mapping[str, int]) -> "Argument":
        if not self.ranges:
            return self
        shape, strides = (
            [sizes.evaluated(n, values) for n in x] for x in (self.shape, self.strides)
        )
        flags = self.read, self.written, self.default, self.loose, "", self.in_place, self._padded
        return Argument(self.name, self.type, shape, strides, *flags)

    def memory(self, value: object) -> tuple[Array, Array | None]:
        """The kernel's memory for a value; and, if that is a copy, the value as an array."""
        if self.matrix:
            length = getattr(value, "shape", None) or (0,)
            return Argument(self.name, self.type, length[:1], (1,)).memory(value)
        array = self._checked(value)
        if self.four_bit:
            if array.shape != self.shape:
                nibbles = np.ascontiguousarray(array)
                return nibbles, None if nibbles is array else array
        elif array.flags.aligned and self._has_layout(array):
            return array, None
        return self.encode(array), array

    def empty(self) -> Array:
        """A new array in the argument's layout, a value an element, on a cache line if large."""
        size = self._span * self._itemsize
        raw = (np.zeros if self._zeroed else np.empty)(size + LINE, np.uint8)
        start = -address(raw) % LINE if size > _SMALL else 0
        return np.ndarray(self.shape, self.dtype, raw, start, self._byte_strides)

    def empty_torch(self) -> Any:
        """The same as a PyTorch tensor."""
        tensor = new_torch(self.type, self.shape, self.strides)
        if self._zeroed:
            tensor.untyped_storage().fill_(0)
        return tensor

    def filled(self) -> Array:
        """The memory of an argument that was left out."""
        bits = np.array(self.default, f"u{self._itemsize}")
        return self.encode(np.broadcast_to(bits.view(self.dtype), self.shape))

    def encode(self, array: Array) -> Array:
        """A copy in the kernel's memory format."""
        if not self.four_bit:
            copy = self.empty()
            copy[...] = array
            return copy
        values = np.zeros(2 * self.nbytes, np.uint8)
        self._view(values)[...] = array.view(np.uint8)
        return values[::2] & 15 | values[1::2] << 4

    def decode(self, memory: Array, array: Array) -> None:
        """Copy what the kernel wrote into the caller's array."""
        if not self.four_bit or array.shape != self.shape:
            array[...] = memory
            return
        values = self._view(np.stack([memory & 15, memory >> 4], axis=-1))
        signed = self.type == "int4" and array.dtype == np.int8
        array.view(np.uint8)[...] = (values ^ 8) - np.uint8(8) if signed else values

    def _view(self, values: Array) -> Array:
        return np.ndarray(self.shape, np.uint8, values, 0, self.strides)

    def _has_layout(self, array: Array) -> bool:
        steps = zip(self.shape, array.strides, self._byte_strides, strict=True)
        return all(size == 1 or given == wanted for size, given, wanted in steps)

    def _checked(self, value: object) -> Array:
        """The value as an array of the argument's type and shape, or as its nibbles."""
        if isinstance(value, int | float | np.generic) and not self.written:
            value = self._scalar(value)
        array, carried = to_numpy(self.name, value)
        if self.written and not array.flags.writeable:
            raise InputError(f"{self.name} is read-only, but the kernel writes to it")
        if self.written and array.size and 0 in array.squeeze().strides:
            raise InputError(f"{self.name} is a broadcast view; an output needs its own memory")
        if self.four_bit and array.dtype == np.uint8 and array.shape in self._nibble_shapes():
            return array
        array = self._typed(array, carried)
        if array.shape == self.shape:
            return array
        if self.loose and _squeezed(array.shape) == _squeezed(self.shape):
            return array.reshape(self.shape)
        raise self._unlike(f"shape {array.shape}", self.shape)

    def _unlike(self, given: str, wanted: object) -> InputError:
        nibbles = f", or uint8 nibbles of {self._nibble_shapes()[0]}" if self.four_bit else ""
        return InputError(f"{self.name} has {given}; expected {wanted}{nibbles}")

    def _typed(self, array: Array, carried: str | None) -> Array:
        if not carried and array.dtype == self.dtype and not self.four_bit:
            return array
        given = carried or array.dtype.name
        if self.four_bit and given == CARRIERS[self.type]:
            least, greatest = FOUR_BIT[self.type]
            if array.size and not least <= array.min() <= array.max() <= greatest:
                raise InputError(f"{self.name} has values outside {least} to {greatest}")
            return array
        if given in spellings(self.type) and array.dtype.isnative:
            return array.view(self.dtype)
        raise self._unlike(f"type {carried or array.dtype}", self.type)

    def _scalar(self, value: Any) -> Array:
        if prod(self.shape) != 1:
            raise InputError(f"{self.name} is a scalar; expected an array of shape {self.shape}")
        if "int" in self.type:
            limits = np.iinfo(CARRIERS.get(self.type, self.type))
            least, greatest = FOUR_BIT.get(self.type, (limits.min, limits.max))
            if not least <= value <= greatest or value != int(value):
                raise InputError(f"{self.name} is {value}; expected a whole number in {self.type}")
        elif self.dtype.kind == "u":
            raise InputError(f"{self.name} is a scalar; without ml_dtypes, pass {self.dtype} bits")
        return np.full(self.shape, value, self.dtype)

    def _nibble_shapes(self) -> list[tuple[int, ...]]:
        """Two values a byte, in the order of memory: by its rows if they are even, or flat."""
        dims = sorted(range(len(self.shape)), key=lambda d: (-self.strides[d], self.shape[d] == 1))
        *outer, inner = [self.shape[d] for d in dims] or [1]
        rows = [(*outer, inner // 2)] if prod(outer) * (inner // 2) == self.nbytes else []
        return [shape for shape in (*rows, (self.nbytes,)) if shape != self.shape] or [(1, 1)]


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
