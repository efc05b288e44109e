"""Calling a region's kernel at one call's sizes.

Dynamo's guards and the shapes and strides of the inputs fix all that a kernel would check, save the
addresses. So a call at new sizes costs little more than any other.
"""

import ctypes
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from tilewright.frontends.pytorch.support import Tensors
from tilewright.problems import sizes
from tilewright.problems.errors import InputError
from tilewright.problems.network import Network
from tilewright.problems.places import PACKED
from tilewright.problems.tensor import Shape, TensorSpec
from tilewright.runtime.cuda_route import Route
from tilewright.runtime.portable.kernel import Kernel
from tilewright.runtime.portable.memory import Array, address, lasting

_Form = tuple[Shape, Shape]
"""A shape and strides."""
_ONE = ctypes.c_int64(1)


class Arguments:
    """Where a graph's arguments are among a region's constants and inputs, and how they lie."""

    def __init__(self, network: Network, constants: Tensors) -> None:
        self.network, self._first_input = network, len(constants)
        self._specs = {name: s for name, s in network.inputs.items() if name.startswith("x")}
        self._gapped = {
            i: form
            for i, x in enumerate(constants)
            if (spec := network.inputs.get(f"c{i}")) and not _lies_as(x, form := _form(spec, {}))
        }

    def position(self, name: str) -> int:
        return int(name[1:]) + self._first_input * name.startswith("x")

    def at(
        self, values: Mapping[str, int], inputs: Tensors
    ) -> tuple[dict[int, _Form], list[_Form]]:
        """The forms of the copies that tensors at some positions need, and those of the outputs."""
        form = cache(partial(_form, values=values))
        wanted = ((int(name[1:]), form(spec)) for name, spec in self._specs.items())
        copies = {self._first_input + i: f for i, f in wanted if not _lies_as(inputs[i], f)}
        return self._gapped | copies, list(map(form, self.network.outputs.values()))


class HostKernel:
    """A kernel for the CPU. Only what it packs is copied, and it reads the rest where it lies."""

    def __init__(self, kernel: Kernel, arguments: Arguments, types: Sequence[torch.dtype]) -> None:
        """`types` are those of the outputs."""
        self._kernel, self._arguments, self._types = kernel, arguments, types
        self._run, self._pack = kernel.entry_points
        network = arguments.network
        given = [name for name in network.inputs if name in self._run.names]
        self._positions = list(map(arguments.position, given))
        names = [*given, *network.outputs, *network.ranges, PACKED]
        self._order = [names.index(str(name)) for name in self._run.names]
        self._limits = [(arguments.position(name), *ends) for name, ends in network.limits]
        needs_none = self._pack and network.inputs.keys().isdisjoint(self._pack.names)
        self._folded = self.pack({}) if needs_none else np.empty(0)

    def pack(self, weights: Mapping[str, torch.Tensor]) -> Array:
        assert self._pack
        specs, packed = self._arguments.network.inputs, lasting(self._kernel.packed_bytes)
        dense = {name: _as(x, _form(specs[name], {})) for name, x in weights.items()}
        unread = dict.fromkeys(self._arguments.network.ranges, ctypes.addressof(_ONE))
        addresses = dict(zip(dense, _addresses(dense.values()), strict=True))
        self._pack.call(self._pack.table(addresses | unread | {PACKED: address(packed)}))
        return packed

    def at(self, values: Mapping[str, int], inputs: Tensors) -> Callable[..., Tensors]:
        copies, forms = self._arguments.at(values, inputs)
        cells = [ctypes.c_int64(values[name]) for name in self._arguments.network.ranges]
        outputs, run = list(zip(forms, self._types, strict=True)), self._run

        def call(tensors: list[torch.Tensor], packed: Array | None) -> Tensors:
            for i, form in copies.items():
                tensors[i] = _as(tensors[i], form)
            for i, low, high in self._limits:
                if not all(low <= int(end) <= high for end in tensors[i].aminmax()):
                    raise InputError("an index is out of range")
            results = [torch.empty_strided(*f, dtype=type, device="cpu") for f, type in outputs]
            addresses = _addresses([*map(tensors.__getitem__, self._positions), *results])
            addresses += map(ctypes.addressof, cells)
            addresses.append(address(self._folded if packed is None else packed))
            run.call(run.layout(*map(addresses.__getitem__, self._order)))
            return results

        return call


class DeviceKernel:
    """A kernel for a GPU. To pack is to bind it to the `weights`."""

    def __init__(
        self,
        kernel: Any,
        arguments: Arguments,
        weights: Collection[str],
        types: Sequence[torch.dtype],
    ) -> None:
        self._kernel, self._arguments = kernel, arguments
        self._boolean_types = types if torch.bool in types else None
        self._given = {
            n: arguments.position(n) for n in arguments.network.inputs if n not in weights
        }

    def pack(self, weights: Mapping[str, torch.Tensor]) -> object:
        return self._kernel.bind(**{name: _stored(x) for name, x in weights.items()})

    def at(self, values: Mapping[str, int], inputs: Tensors) -> Callable[..., Tensors]:
        arguments, network = self._arguments, self._arguments.network
        copies, _ = arguments.at(values, inputs)
        counts = {name: values[name] for name in network.ranges}
        tokens, routes = [1] * len(counts), weakref.WeakKeyDictionary[Any, Route]()

        def call(tensors: list[torch.Tensor], bound: Any) -> Tensors:
            for i, form in copies.items():
                tensors[i] = _as(tensors[i], form)
            kernel, given = bound or self._kernel, map(tensors.__getitem__, self._given.values())
            if route := routes.get(kernel):
                return route(_addresses(given) + tokens)
            named = dict(zip(self._given, map(_stored, given), strict=True)) | counts
            results = kernel(**named)
            if route := kernel.route(named):
                routes[kernel] = route
            return results if isinstance(results, tuple) else [results]

        if types := self._boolean_types:
            return lambda *given: list(map(torch.Tensor.view, call(*given), types))
        return call


def _stored(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor


def _form(spec: TensorSpec, values: Mapping[str, int]) -> _Form:
    at = partial(sizes.evaluated, values=values)
    return tuple(map(at, spec.shape)), tuple(map(at, spec.layout.strides))


def _lies_as(tensor: torch.Tensor, form: _Form) -> bool:
    if tensor.shape != form[0]:
        raise InputError(f"a tensor is {list(tensor.shape)}, but was traced as {list(form[0])}")
    steps = zip(*form, tensor.stride(), strict=True)
    return not tensor.is_neg() and all(n == 1 or a == b for n, a, b in steps)


def _as(tensor: torch.Tensor, form: _Form) -> torch.Tensor:
    return tensor if _lies_as(tensor, form) else tensor.new_empty_strided(*form).copy_(tensor)


def _addresses(tensors: Iterable[torch.Tensor]) -> list[int]:
    if not all(addresses := list(map(torch.Tensor.data_ptr, tensors))):
        raise InputError("the storage of a tensor holds no elements")
    return addresses
