"""Timing on an NVIDIA GPU: CUDA graphs between events."""

import ctypes
from collections.abc import Callable
from functools import partial

from tilewright.runtime.cuda_graph import CudaGraph
from tilewright.runtime.cuda_memory import DeviceMemory, on
from tilewright.runtime.cuda_route import Launcher
from tilewright.targets.cuda import driver
from tilewright.targets.machine import Machine
from tilewright.tuner.measure.gpu_device import GpuDevice, Replay, Stream


class _CudaStream(Stream):
    launcher = Launcher

    def __init__(self, machine: Machine) -> None:
        self.device = driver.current_device()
        with on(self.device):
            handle = driver.result("cuStreamCreate", 0)
            self.start, self.end = (driver.result("cuEventCreate", 0) for _ in range(2))
        driver.call("cuDeviceGetUuid_v2", name := ctypes.create_string_buffer(16), self.device)
        super().__init__(handle, name.raw.hex())

    def wait(self) -> None:
        with on(self.device):
            driver.call("cuStreamSynchronize", self.handle)

    def allocate(self, size: int) -> DeviceMemory:
        return DeviceMemory(size, self.device)

    def recorded(self, enqueue: Callable[[int], object]) -> Replay:
        return partial(CudaGraph(self.device, enqueue).launch, self.handle)

    def time(self, replay: Replay, replays: int) -> float:
        milliseconds = ctypes.c_float()
        with on(self.device):
            replay()
            driver.call("cuEventRecord", self.start, self.handle)
            for _ in range(replays):
                replay()
            driver.call("cuEventRecord", self.end, self.handle)
            driver.call("cuEventSynchronize", self.end)
            driver.call("cuEventElapsedTime", ctypes.byref(milliseconds), self.start, self.end)
        return milliseconds.value / 1e3 / replays


CudaDevice = partial(GpuDevice, stream_type=_CudaStream)
