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
