"""A loaded OpenCL kernel. It takes pyopencl's buffers and arrays without importing pyopencl."""

import sys
from collections.abc import Mapping
from typing import Any

from tilewright.problems.errors import InputError
from tilewright.runtime.device import DeviceTensor, Memory
from tilewright.runtime.device_kernel import Call, DeviceKernel
from tilewright.runtime.module import CompiledModule
from tilewright.runtime.opencl_memory import Buffer, Launcher, address_in, own_queue, queue_of
from tilewright.runtime.portable.argument import Argument
from tilewright.runtime.portable.tensors import numpy_type
from tilewright.targets.machine import Machine
from tilewright.targets.opencl import driver

_FLAGS, _SIZE, _CONTEXT, _PARENT, _OFFSET = 0x1101, 0x1102, 0x1106, 0x1107, 0x1108
_WRITE_ONLY, _READ_ONLY = 2, 4


class OpenClKernel(DeviceKernel):
    """`stream` is a command queue or its handle. By default it is that of the first array on a
    device, or else of what is bound, or else the machine's own."""

    launcher, memory_type = Launcher, Buffer

    def __init__(self, module: CompiledModule, machine: Machine, match: str = "given") -> None:
        super().__init__(module, match)
        self._ordinal = machine.ordinal

    def _sizes(self, given: Mapping[str, object]) -> dict[str, int]:
        """A bare buffer has no shape to tell them."""
        shaped = (n for n, x in given.items() if hasattr(x, "shape") or not _is_on_device(x))
        return super()._sizes({name: given[name] for name in shaped})

    def _new_call(self, given: Mapping[str, object], stream: object) -> Call:
        return _Call(given, self._held, stream, self._ordinal)


class _Call(Call):
    def __init__(
        self, given: Mapping[str, Any], held: Mapping[str, Memory], stream: object, ordinal: int
    ) -> None:
        super().__init__(Buffer)
        self._tensors = {name: value for name, value in given.items() if _is_on_device(value)}
        queues = [q for value in self._tensors.values() if (q := getattr(value, "queue", None))]
        self._queue = stream or next(iter(queues), None)
        if self._tensors and not self._queue:
            raise InputError(f"{min(self._tensors)} has no command queue; pass one as stream=")
        bound = (memory.device for memory in held.values())
        handle = (
            getattr(self._queue, "int_ptr", self._queue) or next(bound, 0) or own_queue(ordinal)
        )
        if type(handle) is not int:
            raise InputError(f"stream is a {type(stream).__name__}; pass a command queue")
        self.device = self.stream = handle
        self._context = queue_of(handle).context
        for name, memory in held.items():
            if queue_of(memory.device).context != self._context:
                raise InputError(
                    f"{name} is bound in another OpenCL context; use bind(stream=queue)"
                )
        self._others = {queue.int_ptr for queue in queues} - {handle}
        for other in self._others:
            driver.call("clFinish", other)

    def take(self, argument: Argument, value: Any) -> None:
        if argument.name not in self._tensors:
            self._upload(argument, value)
            return
        buffer, offset = getattr(value, "base_data", value), 0
        if buffer is not value:
            strides = tuple(stride // value.dtype.itemsize for stride in value.strides)
            view = DeviceTensor(0, value.dtype.name, tuple(value.shape), strides, value)
            if not view.lies_as(argument):
                raise view.unlike(argument)
            offset = value.offset
        self.addresses[argument.name] = self._located(argument, buffer, offset)

    def _located(self, argument: Argument, buffer: Any, offset: int) -> int:
        """A sub-buffer counts as part of its parent, so that overlaps show."""
        if not argument.nbytes:
            return 0
        if not (handle := getattr(buffer, "int_ptr", 0)):
            raise InputError(f"{argument.name} lies in a {type(buffer).__name__}; use a Buffer")
        flags, size, context, parent, start = (
            driver.number("MemObject", handle, key)
            for key in (_FLAGS, _SIZE, _CONTEXT, _PARENT, _OFFSET)
        )
        if context != self._context:
            raise InputError(f"{argument.name} is in another OpenCL context than the command queue")
        if size < offset + argument.nbytes:
            raise InputError(
                f"{argument.name} has {size - offset} bytes; {argument.type} {argument.shape} "
                f"takes {argument.nbytes}"
            )
        if flags & (_READ_ONLY * argument.written | _WRITE_ONLY * argument.read):
            only, other = ("read", "writes") if flags & _READ_ONLY else ("write", "reads")
            raise InputError(f"{argument.name} is {only}-only, but the kernel {other} it")
        return address_in(parent or handle, start + offset)

    def output(self, argument: Argument, given: object) -> object:
        if given is not None or not self._tensors:
            return super().output(argument, given)
        like = next((each for each in self._tensors.values() if hasattr(each, "base_data")), None)
        if like is None:
            raise InputError(f"pass {argument.name}: outputs are only allocated beside arrays")
        pyopencl, type = sys.modules["pyopencl"], numpy_type(argument.type)
        queue = pyopencl.CommandQueue.from_int_ptr(self.stream)
        data = pyopencl.Buffer(queue.context, 0, max(1, argument.nbytes))
        self.addresses[argument.name] = address_in(data.int_ptr)
        strides = [stride * type.itemsize for stride in argument.strides]
        return pyopencl.array.Array(queue, argument.shape, type, data=data, strides=strides)

    def wait(self) -> None:
        driver.call("clFinish", self.stream)

    def finish(self) -> None:
        driver.call("clFinish" if self._others else "clFlush", self.stream)
        super().finish()


def _is_on_device(value: object) -> bool:
    return hasattr(value, "int_ptr") or hasattr(value, "base_data")
