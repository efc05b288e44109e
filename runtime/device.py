"""What the runtimes of all GPU back ends have: device memory, and routines over its addresses."""

import ctypes
import struct
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from tilewright.problems.errors import InputError
from tilewright.runtime.module import Routine
from tilewright.runtime.portable.argument import Argument
from tilewright.runtime.portable.library import Library
from tilewright.runtime.portable.memory import Array
from tilewright.runtime.portable.tensors import FOUR_BIT, spellings

_TOO_LARGE = 1 << 20  # as in launcher.h
_PART, _PARTS = ctypes.c_int64(0), ctypes.c_int64(1)  # Typed here, as `argtypes` slow each call.


class Memory(Protocol):
    """So many bytes on a device, freed with this object. A stream is a driver's handle."""

    size: int
    device: int
    address: int

    def fill(self, source: int, stream: int = 0) -> Self:
        """Copy from a device address, in the stream's order."""

    def upload(self, source: Array, stream: int = 0) -> Self: ...

    def download(self, target: Array, stream: int = 0) -> None: ...


@dataclass(frozen=True)
class DeviceTensor:
    """A caller's tensor. `type` is NumPy's name, and `owner` keeps the memory alive."""

    address: int
    type: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    owner: object

    def lies_as(self, argument: Argument) -> bool:
        """Whether it is exactly the memory that the kernel expects."""
        if argument.type in FOUR_BIT:
            flat = self.shape == (argument.nbytes,) != argument.shape and self.strides == (1,)
            return self.type == "uint8" and flat
        if self.type not in spellings(argument.type):
            return False
        if self.shape != argument.shape and not (argument.loose and all(self.shape)):
            return False
        given, wanted = (
            [(size, stride) for size, stride in zip(t.shape, t.strides, strict=True) if size != 1]
            for t in (self, argument)
        )
        return given == wanted or not argument.nbytes

    def unlike(self, argument: Argument) -> InputError:
        return InputError(
            f"{argument.name} is {self.type} {self.shape} with strides {self.strides}; "
            f"expected {argument.type} {argument.shape} with strides {argument.strides}"
        )


class SizeValues:
    """One call's sizes in the host's memory, where a routine reads them while it is called."""

    def __init__(self, values: Mapping[str, int]) -> None:
        self._cells = {name: ctypes.c_int64(value) for name, value in values.items()}
        self.addresses = {name: ctypes.addressof(cell) for name, cell in self._cells.items()}


class DeviceRoutine(ABC):
    """One routine of a linked module, over device addresses."""

    def __init__(self, library: Library, routine: Routine) -> None:
        self.names = routine.arguments[:-2]
        self._library, self._function = library, library.symbols[routine.regions[0].symbol]
        self._table = struct.Struct("P" * len(routine.arguments)).pack

    def __call__(self, addresses: Mapping[str, int], stream: int) -> None:
        self.launch([addresses[name] for name in self.names], stream)

    def launch(self, addresses: Sequence[int], stream: int) -> None:
        """The addresses are in the order of `names`."""
        status = ctypes.c_int32()
        table = self._table(*addresses, stream, ctypes.addressof(status))
        self._function(table, None, None, _PART, _PARTS)
        if status.value == _TOO_LARGE:
            raise InputError(
                "the call is too large: a dimension or a launch's blocks must stay below 2^31 and, "
                "for one part of a range, a tensor's elements below 2^30"
            )
        if status:
            self._fail(status.value, stream)

    @abstractmethod
    def _fail(self, status: int, stream: int) -> None:
        """Raise the driver's error."""
