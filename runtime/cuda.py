"""A loaded GPU kernel, called with tensors by name."""

import copy
import sys
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from tilewright.problems.errors import InputError
from tilewright.problems.network import Network
from tilewright.problems.places import PACKED
from tilewright.problems.verbose import call_lines, is_verbose
from tilewright.runtime.cuda_memory import DeviceMemory, DeviceTensor, device_of, on, view_of
from tilewright.runtime.cuda_route import Launcher, Route, SizeValues
from tilewright.runtime.module import CompiledModule
from tilewright.runtime.portable.argument import Argument
from tilewright.runtime.portable.library import Library
from tilewright.runtime.portable.solving import solve
from tilewright.runtime.portable.tensors import (
    CARRIERS,
    FOUR_BIT,
    has_memory,
    is_torch,
    mark_written,
)
from tilewright.runtime.signature import signature
from tilewright.targets.cuda import driver

_LEAST_REPLAYED = 3
"""Fewer steps are launched as soon one by one as in a CUDA graph."""
_MOST_ROUTES = 1024

_Arguments = Mapping[str, Argument]


class CudaKernel:
    """Call it with the problem's inputs by name, and optionally the outputs to write into.

    Tensors on the GPU are used in place, and the call returns once the work is queued on `stream`:
    a handle, by default PyTorch's current stream. Anything else is copied there and back.
    """

    def __init__(self, module: CompiledModule, match: str = "given") -> None:
        self.problem, self.target = module.problem.text, module.target.name
        self.instructions, self.config, self.match = module.instructions, module.config, match
        self.packed_bytes = module.packed_bytes
        library = Library(module.code, "kernel")
        self._run = Launcher(library, module.run)
        self._pack = Launcher(library, module.pack) if module.pack else None
        self._ranges = module.problem.ranges
        self._constants = set(self._pack.names) - {PACKED, *self._ranges} if self._pack else set()
        self._arguments = {each["name"]: Argument(**each) for each in signature(module.problem)}
        self._outputs = list(module.problem.outputs)
        self._results = namedtuple("Outputs", self._outputs)  # type: ignore[misc]
        self._in_place = getattr(module.problem, "inplace", False)
        self._lines = partial(call_lines, module.problem) if is_verbose() else None
        self._bound: frozenset[str] = frozenset()
        self._held: dict[str, DeviceMemory] = {}
        self._routes: dict[object, tuple[Route, _Arguments]] = {}
        steps = module.problem.steps if isinstance(module.problem, Network) else ()
        self._replays = len(steps) >= _LEAST_REPLAYED
        self._defaults: dict[int, dict[str, DeviceMemory]] = {}
        self._defaults_on(driver.current_device())  # Now, as a capture would not allow the copies.

    def __repr__(self) -> str:
        return f"<Kernel {self.problem}: {self._about()}>"

    def __call__(self, *positional: object, stream: int | None = None, **given: object) -> Any:
        if positional:
            raise InputError(f"pass arguments by name: {', '.join(self._arguments)}")
        layouts, addresses = _describe(given)
        if stream is None and (known := self._routes.get(layouts)):
            route, arguments = known
            if given.keys().isdisjoint(self._outputs):
                return self._returned(route(addresses))
            if not any(self._overlaps(arguments, dict(zip(given, addresses, strict=True)))):
                new = iter(route(addresses))
                mark_written(map(given.get, self._outputs))
                return self._returned(
                    [given[n] if n in given else next(new) for n in self._outputs]
                )
        call = self._prepare(given, stream, values := self._sizes(given))
        arguments = call.arguments
        needed = (a for a in arguments.values() if a.read and a.name not in self._bound)
        if missing := [a for a in needed if a.name not in call.addresses]:
            raise InputError(
                "missing " + ", ".join(f"{a.name} ({a.type} {a.shape})" for a in missing)
            )
        overlaps = list(self._overlaps(arguments, call.addresses))  # New outputs can have none.
        results = [call.output(arguments[name], given.get(name)) for name in self._outputs]
        for output, other in overlaps:
            # Kernels write while they still read, so they get a copy of any input under an output.
            if other.written:
                raise InputError(f"the outputs {output} and {other.name} overlap")
            copied = DeviceMemory(other.nbytes, call.device)
            call.hold(other.name, copied.fill(call.addresses[other.name], call.stream))
        if self._pack and self._packs(given):
            call.hold(PACKED, DeviceMemory(self.packed_bytes, call.device))
            self._pack(call.addresses, call.stream)
        self._run(call.addresses, call.stream)
        call.finish()
        mark_written(map(given.get, self._outputs))
        if self._lines:
            sys.stderr.write(self._lines(values, self._about()) + "\n")
        elif layouts and layouts not in self._routes:
            pairs = zip(given, addresses, strict=True)
            if all(name in self._ranges or at == call.addresses[name] for name, at in pairs):
                if len(self._routes) >= _MOST_ROUTES:
                    self._routes.clear()
                self._routes[layouts] = self._route(given, call), arguments
        return self._returned(results)

    def route(self, given: Mapping[str, object]) -> Route | None:
        """Not public. After a call that used such tensors in place, that call without checks.

        It serves only these sizes, and ignores the address for one that is given by name.
        """
        return self._routes.get(_describe(given)[0], (None,))[0]

    def bind(self, stream: int | None = None, **constants: object) -> "CudaKernel":
        """A kernel that keeps its own copy of these inputs, packed once if they are weights."""
        changing = {*self._outputs, *self._ranges}
        changing |= {name for name, argument in self._arguments.items() if argument.ranges}
        if wrong := [name for name in constants if name in changing]:
            raise InputError(f"{wrong[0]} cannot be bound: it changes with each call")
        least = {name: each.low for name, each in self._ranges.items()}
        call, bound = self._prepare(constants, stream, least), copy.copy(self)
        bound._bound, bound._held = self._bound | constants.keys(), dict(self._held)
        bound._routes, kept = {}, set(constants)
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

    def _returned(self, results: Sequence[Any]) -> object:
        return results[0] if len(results) == 1 else self._results(*results)

    def _packs(self, given: Mapping[str, object]) -> bool:
        return PACKED not in self._held or not self._constants.isdisjoint(given)

    def _route(self, given: Mapping[str, object], call: "_Call") -> Route:
        pack = self._pack if self._packs(given) else None
        held = {name: memory.address for name, memory in call.held.items()} | call.sizes.addresses
        names = ["" if name in self._ranges else name for name in given]
        new = [call.arguments[name] for name in self._outputs if name not in given]
        launchers, size = ([pack, self._run], self.packed_bytes) if pack else ([self._run], None)
        owners = call.held, call.sizes
        return Route(call.device, launchers, names, held, new, size, self._replays, owners)

    def _sizes(self, given: Mapping[str, object]) -> dict[str, int]:
        present = {name: value for name, value in given.items() if value is not None}
        return solve(self._ranges, self._arguments, present) if self._ranges else {}

    def _about(self) -> str:
        return f"{self.target} {self.instructions} {self.config} match={self.match}"

    def _prepare(
        self, given: Mapping[str, object], stream: int | None, values: Mapping[str, int]
    ) -> "_Call":
        given = {name: value for name, value in given.items() if name not in values}
        for name in given:
            if name in self._bound:
                raise InputError(f"{name} is already bound; bind the original kernel to change it")
            if name not in self._arguments:
                raise InputError(f"unknown argument {name!r}; use {', '.join(self._arguments)}")
        call = _Call(given, self._held, stream, SizeValues(values))
        call.arguments = {name: argument.at(values) for name, argument in self._arguments.items()}
        call.held = self._defaults_on(call.device) | self._held
        for name, argument in self._arguments.items():
            if argument.ranges and argument.default is not None and given.get(name) is None:
                call.held[name] = call.hold(name, _filled(call.arguments[name], call.device))
        call.addresses |= {name: memory.address for name, memory in call.held.items()}
        for name, value in given.items():
            if value is not None:
                call.take(call.arguments[name], value)
        return call

    def _defaults_on(self, device: int) -> dict[str, DeviceMemory]:
        if device not in self._defaults:
            optional = (a for a in self._arguments.values() if a.default is not None)
            self._defaults[device] = {a.name: _filled(a, device) for a in optional if not a.ranges}
        return self._defaults[device]

    def _overlaps(
        self, arguments: _Arguments, addresses: Mapping[str, int]
    ) -> Iterator[tuple[str, Argument]]:
        """Each output with another argument under it, unless the two are meant to be one."""
        for output in filter(addresses.__contains__, self._outputs):
            start, size = addresses[output], arguments[output].nbytes
            for name, other in arguments.items():
                at = addresses.get(name)
                meant = self._in_place and at == start and name in ("src", "src0")
                if at and -other.nbytes < at - start < size and name != output and not meant:
                    yield output, other


def _filled(argument: Argument, device: int) -> DeviceMemory:
    return DeviceMemory(argument.nbytes, device).upload(argument.filled())


def _describe(given: Mapping[str, Any]) -> tuple[tuple[object, ...], list[int]]:
    """All that checks look at, and the addresses; both empty unless every tensor is PyTorch's.

    An integer, such as a size, counts by its value and has a token address.
    """
    layouts: list[object] = []
    addresses = []
    try:
        for name, t in given.items():
            if type(t) is int:
                layouts.append((name, t))
                addresses.append(1)
                continue
            layouts.append((name, t.shape, t.stride(), t.dtype, t.get_device(), t.is_neg()))
            addresses.append(t.data_ptr())
    except (AttributeError, RuntimeError):
        return (), []
    return (tuple(layouts), addresses) if all(addresses) else ((), [])


class _Call:
    """The device addresses of one call's arguments, with the memory and copies that they need."""

    arguments: _Arguments
    """Those of the kernel, at the call's `sizes`."""
    held: dict[str, DeviceMemory]
    """What is bound, and defaults."""

    def __init__(
        self,
        given: Mapping[str, object],
        held: Mapping[str, DeviceMemory],
        stream: int | None,
        sizes: SizeValues,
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
        self.sizes, self.addresses = sizes, dict(sizes.addresses)
        self._temporaries: list[object] = []
        self._views: list[DeviceTensor] = []
        self._copies: list[Callable[[], object]] = []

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

    def output(self, argument: Argument, given: object) -> object:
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

    def _upload(self, argument: Argument, value: object) -> None:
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
