"""Timing on an OpenCL device, by the device's clock, between two markers."""

from collections.abc import Callable
from ctypes import byref, c_size_t
from functools import partial

from tilewright.runtime.opencl_memory import Buffer, Launcher, own_queue, queue_of
from tilewright.targets.machine import Machine
from tilewright.targets.opencl import driver
from tilewright.tuner.measure.gpu_device import GpuDevice, Replay, Stream

_ENDED_AT, _COMPLETE = 0x1283, 0


class _Queue(Stream):
    launcher = Launcher

    def __init__(self, machine: Machine) -> None:
        super().__init__(own_queue(machine.ordinal), f"opencl-{machine.ordinal}")

    def wait(self) -> None:
        driver.call("clFinish", self.handle)

    def allocate(self, size: int) -> Buffer:
        return Buffer(size, self.handle)

    def recorded(self, enqueue: Callable[[int], object]) -> Replay:
        """It runs once now, so that the driver has built all that it needs."""
        with self.turn(alone=False):
            enqueue(self.handle)
        return partial(enqueue, self.handle)

    def time(self, replay: Replay, replays: int) -> float:
        """The queue is held back until it has all the work, so the host's time does not count."""
        gate = driver.create("clCreateUserEvent", queue_of(self.handle).context)
        start, end = c_size_t(), c_size_t()
        try:
            driver.call("clEnqueueBarrierWithWaitList", self.handle, 1, byref(c_size_t(gate)), None)
            for marker, count in ((start, 1), (end, replays)):
                for _ in range(count):
                    replay()
                driver.call("clEnqueueMarkerWithWaitList", self.handle, 0, None, byref(marker))
        finally:
            driver.call("clSetUserEventStatus", gate, _COMPLETE)
        self.wait()
        first, last = (driver.number("EventProfiling", e.value, _ENDED_AT) for e in (start, end))
        for event in (gate, start.value, end.value):
            driver.release("Event", event)
        return (last - first) / 1e9 / replays


OpenClDevice = partial(GpuDevice, stream_type=_Queue)
