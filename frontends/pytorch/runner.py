"""Running a region: its kernels for each shape, and packed weights for as long as they are true."""

import os
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from tilewright.compiler import compile
from tilewright.frontends.pytorch.options import BackendOptions
from tilewright.frontends.pytorch.regions import Region
from tilewright.frontends.pytorch.weights import Watch
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.runtime.portable.kernel import Kernel
from tilewright.runtime.portable.tensors import has_memory
from tilewright.targets import host

Weights = Sequence[torch.Tensor]
_Value = TypeVar("_Value")

_MOST_SHAPES = 4
"""How many forms of a region keep packed weights. Each has its own."""
_MOST_BUILT = 64
_PAUSE_SECONDS = 1.0
"""How long weights go unwatched after watching them failed, or served for only one call."""


@dataclass(frozen=True)
class _Built:
    """A region's kernel for one form, and the positions of what it reads, by name."""

    kernel: Kernel
    constants: dict[str, int]
    inputs: dict[str, int]


@dataclass
class _Packed:
    """Kernels that are bound to the weights at some addresses, by the form of the other inputs."""

    addresses: list[int]
    watch: Watch | None = None
    paused_until: float = 0
    reused: bool = False
    kernels: dict[object, Kernel] = field(default_factory=dict)


class RegionRunner:
    """Modules that differ only in their weights share one. Threads may call it at once."""

    def __init__(self, region: Region, options: BackendOptions) -> None:
        self._region, self._options = region, options
        self._built: dict[object, _Built | str] = {}
        self._packed: dict[object, _Packed] = {}
        self._verbose = os.environ.get("TILEWRIGHT_VERBOSE", "0") not in ("", "0")

    def __call__(self, constants: Weights, inputs: Sequence[Any]) -> Sequence[Any]:
        form = tuple((x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in inputs)
        if (built := self._built.get(form)) is None:
            built = _keep(self._built, form, self._build(constants, inputs), _MOST_BUILT)
        if isinstance(built, str):
            return self._refused(built, constants, inputs)
        given = {name: inputs[i] for name, i in built.inputs.items()}
        try:
            if not (kernel := given and constants and self._bound(built, form, constants)):
                kernel = built.kernel
                given |= {name: constants[i] for name, i in built.constants.items()}
            results = kernel(**given)
        except InputError as error:
            return self._refused(str(error), constants, inputs)
        return results if isinstance(results, tuple) else [results]

    def _build(self, constants: Weights, inputs: Sequence[Any]) -> _Built | str:
        """The kernel, or why there is none. A mistake in the options is raised."""
        options, db = self._options, self._options.db
        target, threads = options.where(self._region.device)
        if target != "cuda":  # A GPU that we cannot serve is a refusal, not a mistake.
            host.resolve(target, threads)
        try:
            problem = self._region.problem(constants, inputs, options.winograd)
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
        positions = (
            {name: i for i in range(len(values)) if (name := f"{kind}{i}") in problem.inputs}
            for kind, values in (("c", constants), ("x", inputs))
        )
        return _Built(kernel, *positions)

    def _bound(self, built: _Built, form: object, constants: Weights) -> Kernel | None:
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
        if kernel := packed.kernels.get(form):
            return kernel
        values = (
            constants if self._options.freeze else packed.watch and packed.watch.copies(constants)
        )
        if not values:
            return None
        kernel = built.kernel.bind(**{name: values[i] for name, i in built.constants.items()})
        return _keep(packed.kernels, form, kernel, _MOST_SHAPES)

    def _watched(self, key: object, addresses: list[int], constants: Weights) -> _Packed:
        packed = _Packed(addresses, None, _after_pause())
        if not self._options.freeze and all(map(has_memory, constants)):
            with suppress(OSError):
                packed = _Packed(addresses, Watch(constants))
        self._packed[key] = packed
        return packed

    def _refused(self, reason: str, constants: Weights, inputs: Sequence[Any]) -> Sequence[Any]:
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
