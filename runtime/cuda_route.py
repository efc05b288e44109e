"""Launching a GPU kernel on addresses, once its arguments have been checked."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from operator import itemgetter

from tilewright.problems.places import PACKED
from tilewright.runtime.cuda_graph import CudaGraph, GraphCache
from tilewright.runtime.device import DeviceRoutine
from tilewright.runtime.portable.argument import Argument
from tilewright.targets.cuda import driver


class Launcher(DeviceRoutine):
    def _fail(self, status: int, stream: int) -> None:
        driver.check(status, "launching the kernel")


class Route:
    """A call on PyTorch's current stream, with tensors that the kernel uses in place.

    It takes the addresses of the `given` arguments, and returns the `new` outputs. If it `replays`,
    addresses that recur, as those of PyTorch's allocator do, get a CUDA graph. That holds no
    values, so each call reads what its tensors hold then. It keeps the `owners` of what is `held`.
    """

    def __init__(
        self,
        device: int,
        launchers: Sequence[DeviceRoutine],
        given: Sequence[str],
        held: Mapping[str, int],
        new: Sequence[Argument],
        packed_bytes: int | None,
        replays: bool,
        owners: object,
    ) -> None:
        torch = sys.modules["torch"]
        self._device, self._held, self.outputs = device, list(held.values()), len(new)
        self._owners, self._current_device = owners, torch._C._cuda_getDevice
        self._empty = torch._C._dynamo.guards._empty_strided_cuda  # Inductor's, at half the cost
        self._stream = torch._C._cuda_getCurrentRawStream
        self._is_capturing = torch._C._cuda_isCurrentStreamCapturing
        specs = {each.name: (each.shape, each.strides, each.type) for each in new}
        specs |= {} if packed_bytes is None else {PACKED: ((packed_bytes,), (1,), "uint8")}
        self._new = [(*layout, getattr(torch, type)) for *layout, type in specs.values()]
        # What is given comes before a default of the same name.
        slot = {name: i for i, name in [*enumerate([*given, *specs, *held])][::-1]}
        # The last position is spare, since a getter of one item would not give a tuple.
        self._steps = [
            (x.launch, itemgetter(*map(slot.__getitem__, x.names), 0)) for x in launchers
        ]
        self._graphs = GraphCache[CudaGraph]() if replays else None

    def __call__(self, given: Sequence[int]) -> list[object]:
        if self._current_device() != self._device:
            with sys.modules["torch"].cuda.device(self._device):
                return self(given)
        tensors, addresses, stream = [], [*given], self._stream(self._device)
        for form in self._new:
            tensors.append(tensor := self._empty(*form))
            addresses.append(tensor.data_ptr())
        addresses += self._held
        if self._graphs and not self._is_capturing():
            capture = partial(CudaGraph, self._device, partial(self._enqueue, addresses))
            if graph := self._graphs.get(tuple(addresses), capture):
                graph.launch(stream)
                return tensors[: self.outputs]
        self._enqueue(addresses, stream)
        return tensors[: self.outputs]

    def _enqueue(self, addresses: Sequence[int], stream: int) -> None:
        for launch, pick in self._steps:
            launch(pick(addresses)[:-1], stream)
