"""Packed weights, which every region and trace shares for as long as they are true."""

import time
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch

from tilewright.frontends.pytorch.plans import Plan
from tilewright.frontends.pytorch.support import Tensors
from tilewright.frontends.pytorch.weights import Watch, watch
from tilewright.problems.drivers.matmul import Matmul
from tilewright.problems.problem import Problem
from tilewright.problems.tensor import TensorSpec
from tilewright.runtime.config import Config
from tilewright.schedules.composite.network.space import NetworkSpace
from tilewright.schedules.composite.range.space import RangeSpace
from tilewright.schedules.registry import default_config, space_of
from tilewright.targets.machine import Machine

_Value = TypeVar("_Value")

_MOST_COPIES = 4
_PAUSE_SECONDS = 1.0
"""How long weights go unwatched after watching them failed, or served for only one call."""


class Packing(NamedTuple):
    """Kernels with equal ones can read each other's copies. A `general` one serves all sizes."""

    key: Hashable
    general: bool


def packing_of(plan: Plan, config: Config, machine: Machine) -> Packing:
    """From all that decides the bytes that a graph's kernel packs."""
    configs = NetworkSpace(plan.network, machine).parted(config)
    layouts = {p: _layout(p, each, machine) for p, each in configs.items() if p.constants}
    order = {name: i for i, name in enumerate(plan.weights)}
    steps = [
        (
            step.constant and step.problem.identity,
            layouts.get(step.problem),
            [
                (name, order.get(at.base), at.offset)
                for name, at in step.places
                if step.constant or name in step.problem.constants
            ],
        )
        for step in plan.network.steps
        if step.constant or step.problem.constants
    ]
    return Packing(repr((machine, plan.network.kept_bytes, steps)), plan.binding is not None)


def _layout(problem: Problem, config: Config | None, machine: Machine) -> object:
    config = config or default_config(problem, machine)
    bare = replace(problem, attributes=replace(problem.attributes, post_ops=()))
    if isinstance(bare, Matmul):  # Its rows may lie in any way.
        bare = replace(bare, src=TensorSpec.plain(bare.src.shape, bare.src.type))
    if isinstance(space := space_of(problem, machine, config), RangeSpace):
        part, config = space.parted(config)[-1]
        space = space_of(problem.near(part.at), machine, config)
    return bare.text, space.name, [config[n] for n, k in space.knobs.items() if k.changes_packing]


@dataclass
class Copies:
    """Those of weights at some addresses, which are true if they are `frozen` or watched."""

    addresses: list[int]
    frozen: bool = False
    watch: Watch | None = None
    paused_until: float = 0
    reused: bool = False
    _packed: dict[Packing, Any] = field(default_factory=dict)

    def get(
        self, packing: Packing, weights: Tensors, pack: Callable[[Tensors], _Value]
    ) -> _Value | None:
        """None if the weights have changed meanwhile."""
        found: _Value | None = self._packed.get(packing)
        if found is None and (values := self.watch.copies(weights) if self.watch else weights):
            # Dynamo's first traces have fixed shapes, which may never come again.
            kept = [each for each in self._packed.items() if each[0].general >= packing.general]
            self._packed = dict(kept[1 - _MOST_COPIES :])
            found = self._packed[packing] = pack(values)
        return found


class _Weights:
    """The tensors at some places in some storages."""

    def __init__(self) -> None:
        self.copies = Copies([])

    def current(self, weights: Tensors, frozen: bool) -> Copies:
        copies, addresses = self.copies, list(map(torch._C._data_address, weights))
        if copies.addresses == addresses:
            if frozen or (copies.watch and copies.watch.unchanged()):
                copies.reused = True
                return copies
            if copies.watch and not copies.reused:  # They change with every call, as in training.
                copies = self.copies = Copies(addresses, paused_until=_after_pause())
                return copies
            if time.monotonic() < copies.paused_until:
                return copies
        found = None if frozen else watch(weights)
        copies = self.copies = Copies(addresses, frozen, found, 0 if found else _after_pause())
        return copies


_shared = weakref.WeakValueDictionary[object, _Weights]()


class PackedWeights:
    """A region's hold on packed weights. They go with their tensors, or with the last region."""

    def __init__(self, frozen: bool) -> None:
        self._frozen, self._held = frozen, dict[object, _Weights]()

    def copies(self, weights: Tensors) -> Copies | None:
        """Where to keep them packed. None if a change could go unseen."""
        places = (*map(torch._C._storage_id, weights), *map(torch.Tensor.storage_offset, weights))
        key = self._frozen, places
        if (held := self._held.get(key)) is None:
            shared_key = key, tuple((x.shape, x.stride(), x.dtype) for x in weights)
            held = self._held[key] = _shared.setdefault(shared_key, _Weights())
            for tensor in weights:
                storage, holder = tensor.untyped_storage(), weakref.ref(self)
                weakref.finalize(storage, _forget, holder, key, shared_key)
        copies = held.current(weights, self._frozen)
        return copies if copies.frozen or copies.watch else None


def _after_pause() -> float:
    return time.monotonic() + _PAUSE_SECONDS


def _forget(holder: Callable[[], PackedWeights | None], key: object, shared_key: object) -> None:
    _shared.pop(shared_key, None)
    if alive := holder():
        alive._held.pop(key, None)
