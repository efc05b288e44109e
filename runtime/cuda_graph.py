"""CUDA graphs, which replay many launches for the host's cost of one."""

import ctypes
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

from tilewright.runtime.cuda_memory import on
from tilewright.targets.cuda import driver

_Graph = TypeVar("_Graph")

_NON_BLOCKING, _CAPTURE_RELAXED = 1, 2
_MOST_KEPT = 16
_CALLS_BEFORE_CAPTURE = 2


class CudaGraph:
    """The work that `enqueue` puts on the stream that it is given."""

    def __init__(self, device: int, enqueue: Callable[[int], object]) -> None:
        self._device, graph = device, ctypes.c_void_p()
        with on(device):
            stream = driver.result("cuStreamCreate", _NON_BLOCKING)
            driver.call("cuStreamBeginCapture_v2", stream, _CAPTURE_RELAXED)
            try:
                enqueue(stream)
            finally:
                driver.call("cuStreamEndCapture", stream, ctypes.byref(graph))
                driver.call("cuStreamDestroy_v2", stream)
            self._handle = driver.result("cuGraphInstantiateWithFlags", graph, 0)
            driver.call("cuGraphDestroy", graph)
        weakref.finalize(self, driver.release, "cuGraphExecDestroy", self._handle).atexit = False

    def launch(self, stream: int) -> None:
        with on(self._device):
            driver.call("cuGraphLaunch", self._handle, stream)


class GraphCache(Generic[_Graph]):
    """Graphs for the latest keys. A capture costs many calls, so only keys that recur get one."""

    def __init__(self) -> None:
        self._recent: dict[object, _Graph | int] = {}

    def get(self, key: object, capture: Callable[[], _Graph]) -> _Graph | None:
        found = self._recent.pop(key, 0)
        if isinstance(found, int):
            found = found + 1 if found < _CALLS_BEFORE_CAPTURE else capture()
            for oldest in list(self._recent)[: 1 - _MOST_KEPT]:
                self._recent.pop(oldest, None)
        self._recent[key] = found
        return None if isinstance(found, int) else found
