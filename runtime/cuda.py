"""A loaded GPU kernel, called with tensors by name."""

import copy
import ctypes
import os
import sys
from collections import namedtuple
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tilewright.problems.errors import InputError
from tilewright.problems.places import PACKED
from tilewright.problems.verbose import kernel_lines
from tilewright.runtime.cuda_memory import DeviceMemory, DeviceTensor, device_of, on, view_of
from tilewright.runtime.module import CompiledModule, Routine
from tilewright.runtime.portable.argument import Argument
from tilewright.runtime.portable.library import Library
from tilewright.runtime.portable.tensors import (
    CARRIERS,
    FOUR_BIT,
    has_memory,
    is_torch,
    mark_written,
)
from tilewright.runtime.signature import signature
from tilewright.targets.cuda import driver


class Launcher:
    """One routine of a linked image, over device addresses."""

    def __init__(self, library: Library, routine: Routine) -> None:
        self.names = routine.arguments[:-2]
        self._library, self._function = library, library.symbols[routine.phases[0].symbol]
        self._function.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 2
        self._table = ctypes.c_size_t * len(routine.arguments)

    def __call__(self, addresses: Mapping[str, int], stream: int) -> None:
        status = ctypes.c_int32()
        table = self._table(*[addresses[n] for n in self.names], stream, ctypes.addressof(status))
        self._function(table, None, None, 0, 1)
        driver.check(status.value, "launching the kernel")


class CudaKernel:
    """Call it with the problem's inputs by name, and optionally the outputs to write into.

    Tensors on the GPU are used in place, and the call returns once the work is queued on `stream`:
    a handle, by default PyTorch's current stream. Anything else is copied there and back.
    """

    def __init__(self, image: CompiledModule, match: str = "given") -> None:
        self.problem, self.target = image.problem.text, image.target.name
        self.instructions, self.config, self.match = image.instructions, image.config, match
        self.packed_bytes = image.packed_bytes
        library = Library(image.code, "kernel")
        self._run = Launcher(library, image.run)
        self._pack = Launcher(library, image.pack) if image.pack else None
        self._constants = set(self._pack.names) - {PACKED} if self._pack else set()
        self._arguments = {each["name"]: Argument(**each) for each in signature(image.problem)}
        self._outputs = list(image.problem.outputs)
        self._results = namedtuple("Outputs", self._outputs)  # type: ignore[misc]
        self._in_place = getattr(image.problem, "inplace", False)
        self._verbose = os.environ.get("TILEWRIGHT_VERBOSE", "0") not in ("", "0")
        self._kernel_lines = kernel_lines(image.problem) if self._verbose else ""
        self._bound: frozenset[str] = frozenset()
        self._held: dict[str, DeviceMemory] = {}
        self._usable: set[object] = set()
        self._defaults: dict[int, dict[str, DeviceMemory]] = {}
        self._defaults_on(driver.current_device())  # Now, as a capture would not allow the copies.

    def __repr__(self) -> str:
        return f"<Kernel {self.problem}: {self._about()}>"

    def __call__(self, *positional: Any, stream: int | None = None, **given: Any) -> Any:
        if positional:
            raise InputError(f"pass arguments by name: {', '.join(self._arguments)}")
        call = self._prepare(given, stream)
        needed = (a for a in self._arguments.values() if a.read and a.name not in self._bound)
        if missing := [a for a in needed if a.name not in call.addresses]:
            raise InputError(
                "missing " + ", ".join(f"{a.name} ({a.type} {a.shape})" for a in missing)
            )
        results = [call.output(self._arguments[name], given.get(name)) for name in self._outputs]
        for name in self._outputs:
            self._separate(call, self._arguments[name])
        if self._pack and (PACKED not in self._held or not self._constants.isdisjoint(given)):
            call.hold(PACKED, DeviceMemory(self.packed_bytes, call.device))
            self._pack(call.addresses, call.stream)
        self._run(call.addresses, call.stream)
        call.finish()
        mark_written(map(given.get, self._outputs))
        if self._verbose:
            sys.stderr.write(
                f"{self._kernel_lines}tilewright_verbose,{self.problem} # {self._about()}\n"
            )
        return results[0] if len(results) == 1 else self._results(*results)

    def bind(self, stream: int | None = None, **constants: Any) -> "CudaKernel":
        """A kernel that keeps its own copy of these inputs, packed once if they are weights."""
        if written := [name for name in constants if name in self._outputs]:
            raise InputError(f"{written[0]} cannot be bound: it changes with each call")
        call, bound = self._prepare(constants, stream), copy.copy(self)
        bound._bound, bound._held = self._bound | constants.keys(), dict(self._held)
        kept = set(constants)
        if self._pack and self._constants & kept and self._constants <= call.addresses.keys():
            bound._held[PACKED] = call.hold(PACKED, DeviceMemory(self.packed_bytes, call.device))
            self._pack(call.addresses, call.stream)
            if self._constants <= bound._bound:  # No call can make it pack again.
                kept -= self._constants.difference(self._run.names)
        for name in kept:
            memory = DeviceMemory(self._arguments[name].nbytes, call.device)
            bound._held[name] = memory.fill(call.addresses[name], call.stream)
        with on(call.device):
            driver.call("cuStreamSynchronize", call.stream)
        return bound

    def _about(self) -> str:
        return f"{self.target} {self.instructions} {self.config} match={self.match}"

    def _prepare(self, given: Mapping[str, Any], stream: int | None) -> "_Call":
        for name in given:
            if name in self._bound:
                raise InputError(f"{name} is already bound; bind the original kernel to change it")
            if name not in self._arguments:
                raise InputError(f"unknown argument {name!r}; use {', '.join(self._arguments)}")
        call = _Call(given, self._held, stream)
        for name, memory in (self._defaults_on(call.device) | self._held).items():
            call.addresses[name] = memory.address
        for name, value in given.items():
            if value is not None:
                self._take(call, name, value)
        return call

    def _take(self, call: "_Call", name: str, value: Any) -> None:
        """A PyTorch tensor like one that was used in place skips the checks: a model has many."""
        at = value.data_ptr() if is_torch(value) and value.is_cuda else 0
        layout = at and (name, value.shape, value.stride(), value.dtype, value.is_neg())
        if layout in self._usable:
            call.addresses[name] = at
            return
        call.take(self._arguments[name], value)
        if at and call.addresses[name] == at:
            self._usable.add(layout)

    def _defaults_on(self, device: int) -> dict[str, DeviceMemory]:
        if device not in self._defaults:
            optional = (a for a in self._arguments.values() if a.default is not None)
            self._defaults[device] = {
                a.name: DeviceMemory(a.nbytes, device).upload(a.filled()) for a in optional
            }
        return self._defaults[device]

    def _separate(self, call: "_Call", output: Argument) -> None:
        """Kernels write while they still read, so give them a copy of any input under an output."""
        start = call.addresses[output.name]
        for name, other in self._arguments.items():
            at = call.addresses.get(name)
            if at and -other.nbytes < at - start < output.nbytes and other is not output:
                if other.written:
                    raise InputError(f"the outputs {output.name} and {name} overlap")
                if not (self._in_place and at == start and name in ("src", "src0")):
                    call.hold(name, DeviceMemory(other.nbytes, call.device).fill(at, call.stream))


class _Call:
    """The device addresses of one call's arguments, with the memory and copies that they need."""

    def __init__(
        self, given: Mapping[str, Any], held: Mapping[str, DeviceMemory], stream: int | None
    ) -> None:
        self._devices = {name: device_of(value) for name, value in given.items()}
        found = {name: at for name, at in self._devices.items() if at is not None}
        self._torch = any(is_torch(given[name]) for name in found)
        self._foreign = bool(found) and not self._torch
        found |= {name: memory.device for name, memory in held.items()}
        if len({*found.values()}) > 1:
            where = ", ".join(f"{name} on cuda:{device}" for name, device in found.items())
            raise InputError(f"arguments must share one GPU, but there are {where}")
        self.device = next(iter(found.values())) if found else driver.current_device()
        torch, self._usual = sys.modules.get("torch"), 0
        if torch and torch.cuda.is_initialized():
            self._usual = torch.cuda.current_stream(self.device).cuda_stream
        if stream is not None and type(stream) is not int:
            raise InputError(f"stream is a {type(stream).__name__}; pass its handle, an integer")
        self.stream = self._usual if stream is None else stream
        self.addresses: dict[str, int] = {}
        self._temporaries: list[Any] = []
        self._views: list[DeviceTensor] = []
        self._copies: list[Callable[[], Any]] = []

    def hold(self, name: str, memory: DeviceMemory) -> DeviceMemory:
        self._temporaries.append(memory)
        self.addresses[name] = memory.address
        return memory

    def take(self, argument: Argument, value: Any) -> None:
        if self._devices.get(argument.name) is None:
            self._upload(argument, value)
            return
        if is_torch(value) and not has_memory(value := value.detach()):
            raise InputError(f"the storage of {argument.name} does not hold its elements")
        view = view_of(value, self.stream)
        self._views.append(view)
        if _lies_as(view, argument) and not (is_torch(value) and value.is_neg()):
            self.addresses[argument.name] = view.address
        elif not is_torch(value) or self.stream != self._usual:
            raise InputError(
                f"{argument.name} is {view.type} {view.shape} with strides {view.strides}; "
                f"expected {argument.type} {argument.shape} with strides {argument.strides}"
            )
        elif view.type == argument.type and view.shape == argument.shape:
            self._temporaries.append(converted := self._tensor(argument).copy_(value))
            if argument.written:
                self._copies.append(partial(value.copy_, converted))
        else:  # The host's checks name what is wrong, or else its conversions apply.
            self._upload(argument, on_host := value.cpu())
            if argument.written:
                self._copies.append(partial(value.copy_, on_host))

    def output(self, argument: Argument, given: Any) -> Any:
        """What the call returns for an output: a new tensor beside the inputs, if none is given."""
        if given is not None:
            return given
        if self._torch:
            return self._tensor(argument)
        if self._foreign:
            raise InputError(f"pass {argument.name}: GPU outputs are only allocated for PyTorch")
        self._upload(argument, array := argument.empty())
        return array

    def finish(self) -> None:
        if self._temporaries and self.stream != self._usual:  # They are about to be reused.
            with on(self.device):
                driver.call("cuStreamSynchronize", self.stream)
        for each in self._copies:
            each()

    def _tensor(self, argument: Argument) -> Any:
        torch = sys.modules["torch"]
        where = {"dtype": getattr(torch, argument.type), "device": f"cuda:{self.device}"}
        tensor = torch.empty_strided(argument.shape, argument.strides, **where)
        self.addresses[argument.name] = tensor.data_ptr()
        return tensor

    def _upload(self, argument: Argument, value: Any) -> None:
        array, original = argument.memory(value)
        memory = self.hold(argument.name, DeviceMemory(argument.nbytes, self.device))
        memory.upload(array, self.stream)
        if argument.written:
            self._copies.append(partial(memory.download, array, self.stream))
            if original is not None:
                self._copies.append(partial(argument.decode, array, original))


def _lies_as(view: DeviceTensor, argument: Argument) -> bool:
    """Whether a tensor is exactly the memory that the kernel expects."""
    if argument.type in FOUR_BIT:
        flat = view.shape == (argument.nbytes,) != argument.shape and view.strides == (1,)
        return view.type == "uint8" and flat
    if view.type not in (argument.type, CARRIERS.get(argument.type)):
        return False
    if view.shape != argument.shape and not (argument.loose and all(view.shape)):
        return False
    given, wanted = (
        [(size, stride) for size, stride in zip(t.shape, t.strides, strict=True) if size != 1]
        for t in (view, argument)
    )
    return given == wanted or not argument.nbytes
