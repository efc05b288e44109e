"""Launching a GPU kernel on addresses, once its arguments have been checked."""

import ctypes
import struct
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from operator import itemgetter

from tilewright.problems.errors import InputError
from tilewright.problems.places import PACKED
from tilewright.runtime.cuda_graph import CudaGraph, GraphCache
from tilewright.runtime.module import Routine
from tilewright.runtime.portable.argument import Argument
from tilewright.runtime.portable.library import Library
from tilewright.targets.cuda import driver

_TOO_LARGE = 1 << 20  # as in launcher.h


class SizeValues:
    """One call's sizes in the host's memory, where a routine reads them while it is called."""

    def __init__(self, values: Mapping[str, int]) -> None:
        self._cells = {name: ctypes.c_int64(value) for name, value in values.items()}
        self.addresses = {name: ctypes.addressof(cell) for name, cell in self._cells.items()}


class Launcher:
    """One routine of a linked module, over device addresses."""

    def __init__(self, library: Library, routine: Routine) -> None:
        self.names = routine.arguments[:-2]
        self._library, self._function = library, library.symbols[routine.regions[0].symbol]
        self._function.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 2
        self._table = struct.Struct("P" * len(routine.arguments)).pack

    def __call__(self, addresses: Mapping[str, int], stream: int) -> None:
        self.launch([addresses[name] for name in self.names], stream)

    def launch(self, addresses: Sequence[int], stream: int) -> None:
        """The addresses are in the order of `names`."""
        status = ctypes.c_int32()
        self._function(self._table(*addresses, stream, ctypes.addressof(status)), None, None, 0, 1)
        if status.value == _TOO_LARGE:
            raise InputError(
                "the call is too large: a dimension or a launch's blocks must stay below 2^31 and, "
                "for one part of a range, a tensor's elements below 2^30"
            )
        if status:
            driver.check(status.value, "launching the kernel")


class Route:
    """A call on PyTorch's current stream, with tensors that the kernel uses in place.

    It takes the addresses of the `given` arguments, and returns the `new` outputs. If it `replays`,
    addresses that recur, as those of PyTorch's allocator do, get a CUDA graph. That holds no
    values, so each call reads what its tensors hold then. It keeps the `owners` of what is `held`.
    """

    def __init__(
        self,
        device: int,
        launchers: Sequence[Launcher],
        given: Sequence[str],
        held: Mapping[str, int],
        new: Sequence[Argument],
        packed_bytes: int | None,
        replays: bool,
        owners: object,
    ) -> None:
        torch = sys.modules["torch"]
        self._device, self._held, self._outputs = device, list(held.values()), len(new)
        self._owners = owners
        self._stream = torch._C._cuda_getCurrentRawStream
        self._is_capturing = torch._C._cuda_isCurrentStreamCapturing
        specs = {each.name: (each.shape, each.strides, each.type) for each in new}
        specs |= {} if packed_bytes is None else {PACKED: ((packed_bytes,), (1,), "uint8")}
        empty = partial(torch.empty_strided, device=torch.device("cuda", device))
        self._allocators = [
            partial(empty, shape, strides, dtype=getattr(torch, type))
            for shape, strides, type in specs.values()
        ]
        # What is given comes before a default of the same name.
        slot = {name: i for i, name in [*enumerate([*given, *specs, *held])][::-1]}
        # The last position is spare, since a getter of one item would not give a tuple.
        self._steps = [
            (x.launch, itemgetter(*map(slot.__getitem__, x.names), 0)) for x in launchers
        ]
        self._graphs = GraphCache[CudaGraph]() if replays else None

    def __call__(self, given: Sequence[int]) -> list[object]:
        tensors = [allocate() for allocate in self._allocators]
        addresses = (*given, *[tensor.data_ptr() for tensor in tensors], *self._held)
        stream, graph = self._stream(self._device), None
        if self._graphs and not self._is_capturing():
            enqueue = partial(self._enqueue, addresses)
            graph = self._graphs.get(addresses, partial(CudaGraph, self._device, enqueue))
        if graph:
            graph.launch(stream)
        else:
            self._enqueue(addresses, stream)
        return tensors[: self._outputs]

    def _enqueue(self, addresses: Sequence[int], stream: int) -> None:
        for launch, pick in self._steps:
            launch(pick(addresses)[:-1], stream)
