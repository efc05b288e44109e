"""A loaded CUDA kernel: PyTorch's tensors and streams, and calls that skip their checks."""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

from tilewright.problems.errors import InputError
from tilewright.problems.network import Network
from tilewright.runtime.cuda_memory import DeviceMemory, device_of, on, view_of
from tilewright.runtime.cuda_route import Launcher, Route
from tilewright.runtime.device import DeviceTensor, Memory
from tilewright.runtime.device_kernel import Arguments, Call, DeviceKernel
from tilewright.runtime.module import CompiledModule
from tilewright.runtime.portable.argument import Argument
from tilewright.runtime.portable.tensors import (
    has_memory,
    is_torch,
    mark_written,
)
from tilewright.targets.cuda import driver

_LEAST_REPLAYED = 3
"""Fewer steps are launched as soon one by one as in a CUDA graph."""
_MOST_ROUTES = 1024


class CudaKernel(DeviceKernel):
    """`stream` is a handle, by default that of PyTorch's current stream."""

    launcher, memory_type = Launcher, DeviceMemory

    def __init__(self, module: CompiledModule, match: str = "given") -> None:
        super().__init__(module, match)
        self._routes: dict[object, tuple[Route, Arguments]] = {}
        steps = module.problem.steps if isinstance(module.problem, Network) else ()
        self._replays = len(steps) >= _LEAST_REPLAYED
        self._defaults_on(driver.current_device())  # Now, as a capture would not allow the copies.

    def __call__(self, *positional: object, stream: object = None, **given: object) -> Any:
        if positional:
            return super().__call__(*positional)
        layouts, addresses = _describe(given)
        if stream is None and (known := self._routes.get(layouts)):
            route, arguments = known
            if route.outputs == len(self._outputs):
                return self._returned(route(addresses))
            if not any(self._overlaps(arguments, dict(zip(given, addresses, strict=True)))):
                new = iter(route(addresses))
                mark_written(map(given.get, self._outputs))
                return self._returned(
                    [given[n] if n in given else next(new) for n in self._outputs]
                )
        call, results = self._checked(given, stream)
        if layouts and not self._lines and layouts not in self._routes:
            pairs = zip(given, addresses, strict=True)
            if all(name in self._ranges or at == call.addresses[name] for name, at in pairs):
                if len(self._routes) >= _MOST_ROUTES:
                    self._routes.clear()
                self._routes[layouts] = self._route(given, call), call.arguments
        return self._returned(results)

    def route(self, given: Mapping[str, object]) -> Route | None:
        """Not public. After a call that used such tensors in place, that call without checks.

        It serves only these sizes, and ignores the address for one that is given by name.
        """
        return self._routes.get(_describe(given)[0], (None,))[0]

    def bind(self, stream: object = None, **constants: object) -> Self:
        (bound := super().bind(stream, **constants))._routes = {}
        return bound

    def _new_call(self, given: Mapping[str, object], stream: object) -> Call:
        return _Call(given, self._held, stream)

    def _route(self, given: Mapping[str, object], call: Call) -> Route:
        pack = self._pack if self._packs(given) else None
        held = {name: memory.address for name, memory in call.held.items()} | call.sizes.addresses
        names = ["" if name in self._ranges else name for name in given]
        new = [call.arguments[name] for name in self._outputs if name not in given]
        launchers, size = ([pack, self._run], self.packed_bytes) if pack else ([self._run], None)
        owners = call.held, call.sizes
        return Route(call.device, launchers, names, held, new, size, self._replays, owners)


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


class _Call(Call):
    def __init__(
        self, given: Mapping[str, object], held: Mapping[str, Memory], stream: object
    ) -> None:
        super().__init__(DeviceMemory)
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
        self._views: list[DeviceTensor] = []

    def take(self, argument: Argument, value: Any) -> None:
        if self._devices.get(argument.name) is None:
            self._upload(argument, value)
            return
        if is_torch(value) and not has_memory(value := value.detach()):
            raise InputError(f"the storage of {argument.name} does not hold its elements")
        view = view_of(value, self.stream)
        self._views.append(view)
        if view.lies_as(argument) and not (is_torch(value) and value.is_neg()):
            self.addresses[argument.name] = view.address
        elif not is_torch(value) or self.stream != self._usual:
            raise view.unlike(argument)
        elif view.type == argument.type and view.shape == argument.shape:
            self._temporaries.append(converted := self._tensor(argument).copy_(value))
            if argument.written:
                self._copies.append(partial(value.copy_, converted))
        else:  # The host's checks name what is wrong, or else its conversions apply.
            self._upload(argument, on_host := value.cpu())
            if argument.written:
                self._copies.append(partial(value.copy_, on_host))

    def output(self, argument: Argument, given: object) -> object:
        if given is None and self._foreign:
            raise InputError(f"pass {argument.name}: GPU outputs are only allocated for PyTorch")
        if given is None and self._torch:
            return self._tensor(argument)
        return super().output(argument, given)

    def wait(self) -> None:
        with on(self.device):
            driver.call("cuStreamSynchronize", self.stream)

    def finish(self) -> None:
        if self._temporaries and self.stream != self._usual:  # They are about to be reused.
            self.wait()
        super().finish()

    def _tensor(self, argument: Argument) -> Any:
        torch = sys.modules["torch"]
        where = {"dtype": getattr(torch, argument.type), "device": f"cuda:{self.device}"}
        tensor = torch.empty_strided(argument.shape, argument.strides, **where)
        self.addresses[argument.name] = tensor.data_ptr()
        return tensor
