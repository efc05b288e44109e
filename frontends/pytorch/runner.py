"""Running a region: its kernels for each shape, and packed weights for as long as they are true."""

import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from tilewright.compiler import compile
from tilewright.frontends.pytorch.options import BackendOptions, tf32_layers
from tilewright.frontends.pytorch.regions import Region
from tilewright.frontends.pytorch.support import Tensors, is_dense
from tilewright.frontends.pytorch.weights import Watch, watch
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.verbose import is_verbose
from tilewright.runtime.cuda import CudaKernel
from tilewright.runtime.cuda_route import Route
from tilewright.runtime.portable.kernel import Kernel
from tilewright.targets import host
from tilewright.targets.backend import backend_of

_Value = TypeVar("_Value")

_MOST_SHAPES = 4
"""How many forms of a region keep packed weights. Each has its own."""
_MOST_BUILT = 64
_PAUSE_SECONDS = 1.0
"""How long weights go unwatched after watching them failed, or served for only one call."""


@dataclass
class _Built:
    """A region's kernel for one form, and the positions of what it reads, by name."""

    kernel: Kernel
    constants: dict[str, int]
    inputs: dict[str, int]
    route: Route | None = None
    gapped: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """The strides of a dense copy, for each input on a GPU that has gaps or repeats."""

    def __call__(self, constants: Tensors, inputs: Tensors) -> Any:
        """Dynamo's guards and the form fix all that a GPU kernel checks, save the addresses."""
        copies = {
            i: inputs[i].new_empty_strided(inputs[i].shape, strides).copy_(inputs[i])
            for i, strides in self.gapped.items()
        }
        tensors = [copies.get(i, inputs[i]) for i in self.inputs.values()]
        tensors += [constants[i] for i in self.constants.values()]
        if self.route and all(addresses := list(map(torch.Tensor.data_ptr, tensors))):
            return tuple(self.route(addresses))
        given = dict(zip((*self.inputs, *self.constants), tensors, strict=True))
        results = self.kernel(**given)
        kernel: object = self.kernel
        self.route = kernel.route(given) if isinstance(kernel, CudaKernel) else None
        return results


@dataclass
class _Packed:
    """Kernels that are bound to the weights at some addresses, by the form of the other inputs."""

    addresses: list[int]
    watch: Watch | None = None
    paused_until: float = 0
    reused: bool = False
    kernels: dict[object, _Built] = field(default_factory=dict)


class RegionRunner:
    """Modules that differ only in their weights share one. Threads may call it at once."""

    def __init__(self, region: Region, options: BackendOptions) -> None:
        self._region, self._options = region, options
        self._device, self._may_pack = region.device, region.device.type == "cpu" or options.freeze
        self._built: dict[object, _Built | str] = {}
        self._packed: dict[object, _Packed] = {}
        self._verbose = is_verbose()

    def __call__(self, constants: Tensors, inputs: Tensors) -> Tensors:
        form = tuple((x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in inputs)
        form += tf32_layers(self._device)
        built = self._bound(form, constants, inputs) if constants and self._may_pack else None
        built = built or self._unbound(form, constants, inputs, packs=False)
        if isinstance(built, str):
            return self._refused(built, constants, inputs)
        try:
            results = built(constants, inputs)
        except InputError as error:
            return self._refused(str(error), constants, inputs)
        return results if isinstance(results, tuple) else [results]

    def _unbound(
        self, form: object, constants: Tensors, inputs: Tensors, packs: bool
    ) -> _Built | str:
        return self._built.get((form, packs)) or _keep(
            self._built, (form, packs), self._build(constants, inputs, packs), _MOST_BUILT
        )

    def _build(self, constants: Tensors, inputs: Tensors, packs: bool) -> _Built | str:
        """The kernel, or why there is none. A mistake in the options is raised."""
        options, db = self._options, self._options.db
        target, threads = options.where(self._region.device)
        # A GPU that we cannot serve is a refusal, not a mistake.
        if not backend_of(target).on_device:
            host.resolve(target, threads)
        try:
            problem = self._region.problem(constants, inputs, options.winograd, packs)
        except InputError as error:
            return str(error)
        try:
            if options.tune:
                from tilewright.tuner.tune import tune

                db = db or "tuning.db"
                tune(problem, db, time=options.tune, target=target, threads=threads)
            kernel = compile(problem, db, target, threads)
        except UnsupportedError as error:
            return str(error)
        weights, others = (
            {name: i for i in range(len(values)) if (name := f"{kind}{i}") in problem.inputs}
            for kind, values in (("c", constants), ("x", inputs))
        )
        gapped = {
            i: problem.inputs[name].layout.strides
            for name, i in others.items()
            if inputs[i].is_cuda and not is_dense(inputs[i])
        }
        return _Built(kernel, weights, others, gapped=gapped)

    def _bound(self, form: object, constants: Tensors, inputs: Tensors) -> _Built | str | None:
        """The kernel with these weights packed, if they are known not to have changed since."""
        key = (*map(torch._C._storage_id, constants), *map(torch.Tensor.storage_offset, constants))
        addresses = list(map(torch._C._data_address, constants))
        if (packed := self._packed.get(key)) is None:
            for tensor in constants:
                weakref.finalize(tensor.untyped_storage(), _forget, weakref.ref(self), key)
        if packed is None or packed.addresses != addresses:
            packed = self._watched(key, addresses, constants)
        elif self._options.freeze or (packed.watch and packed.watch.unchanged()):
            packed.reused = True
        elif packed.watch and not packed.reused:  # They change with every call, as in training.
            packed = self._packed[key] = _Packed(addresses, None, _after_pause())
        elif time.monotonic() >= packed.paused_until:
            packed = self._watched(key, addresses, constants)
        if bound := packed.kernels.get(form):
            return bound
        if not (self._options.freeze or packed.watch):
            return None
        if isinstance(built := self._unbound(form, constants, inputs, packs=True), str):
            return built
        if not built.inputs:  # All its work would be done in packing.
            return built
        if not (values := packed.watch.copies(constants) if packed.watch else constants):
            return None
        try:
            kernel = built.kernel.bind(**{name: values[i] for name, i in built.constants.items()})
        except InputError as error:
            return str(error)
        return _keep(
            packed.kernels,
            form,
            replace(built, kernel=kernel, constants={}, route=None),
            _MOST_SHAPES,
        )

    def _watched(self, key: object, addresses: list[int], constants: Tensors) -> _Packed:
        found = None if self._options.freeze else watch(constants)
        packed = self._packed[key] = _Packed(addresses, found, 0 if found else _after_pause())
        return packed

    def _refused(self, reason: str, constants: Tensors, inputs: Tensors) -> Tensors:
        if self._verbose:
            names = ", ".join(dict.fromkeys(str(node.target) for node in self._region.operations))
            sys.stderr.write(
                f"# tilewright leaves {names} to PyTorch: {' '.join(reason.split())}\n"
            )
        return self._region.eagerly(constants, inputs)


def _after_pause() -> float:
    return time.monotonic() + _PAUSE_SECONDS


def _forget(runner: Callable[[], RegionRunner | None], key: object) -> None:
    if alive := runner():
        alive._packed.pop(key, None)


def _keep(kept: dict[object, _Value], key: object, value: _Value, most: int) -> _Value:
    kept[key] = value
    for oldest in list(kept)[:-most]:
        kept.pop(oldest, None)
    return value
