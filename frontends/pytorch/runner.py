"""Running a region: finding or building the kernel for each call, and its packed weights."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from tilewright.compiler import compile
from tilewright.frontends.pytorch.calls import Arguments, DeviceKernel, HostKernel
from tilewright.frontends.pytorch.options import BackendOptions, tf32_layers
from tilewright.frontends.pytorch.packing import PackedWeights, Packing, packing_of
from tilewright.frontends.pytorch.plans import Plan, planned
from tilewright.frontends.pytorch.regions import Region
from tilewright.frontends.pytorch.support import Tensors
from tilewright.problems import sizes
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.verbose import is_verbose
from tilewright.runtime.config import Config
from tilewright.targets import host

_MOST_FORMS = 512


class _Built:
    """A plan's kernel, which is built when it is first needed."""

    def __init__(
        self, plan: Plan, region: Region, options: BackendOptions, constants: Tensors, why: str
    ) -> None:
        self.plan, self._region, self._options, self._why = plan, region, options, why
        self.arguments = Arguments(plan.network, constants)

    @cached_property
    def loaded(self) -> tuple[HostKernel | DeviceKernel, Packing]:
        plan, network, options, db = self.plan, self.plan.network, self._options, self._options.db
        target, threads = options.where(self._region.device)
        if is_verbose():
            served = sizes.declaration(network.ranges) or "one shape"
            _say(f"builds {len(network.kernels)} kernels for {served}: {plan.reason or self._why}")
        if options.tune:
            from tilewright.tuner.tune import tune

            db = db or "tuning.db"
            tune(network, db, time=options.tune, target=target, threads=threads)
        kernel = compile(network, db, target, threads)
        types = [node.meta["val"].dtype for node in self._region.outputs]
        if self._region.device.type != "cpu":
            bindable = DeviceKernel(kernel, self.arguments, plan.weights, types)
            return bindable, Packing(bindable, plan.binding is not None)
        packing = packing_of(plan, Config(kernel.config), host.resolve(target, threads))
        return HostKernel(kernel, self.arguments, types), packing


@dataclass
class _Route:
    """What serves inputs of one form: their shapes and strides, and the values of numbers."""

    built: _Built
    sizes: Mapping[str, int]
    call: Callable[..., Tensors] | None = None


class RegionRunner:
    """Modules that differ only in their weights share one. Threads may call it at once."""

    def __init__(self, region: Region, options: BackendOptions) -> None:
        self._region, self._options, self._device = region, options, region.device
        may_pack = bool(region.constants) and (self._device.type == "cpu" or options.freeze)
        self._packs = (True, False) if may_pack else (False,)
        self._packed = PackedWeights(options.freeze)
        self._routes: dict[object, _Route | str] = {}
        self._ranged: dict[object, list[_Built]] = {}
        self._not_ranged = ""
        self._verbose = is_verbose()

    def __call__(self, constants: Tensors, inputs: Tensors) -> Tensors:
        form = tuple((x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in inputs)
        tf32 = tf32_layers(self._device)
        for packs in self._packs:
            if (route := self._routes.get(key := (form, tf32, packs))) is None:
                if len(self._routes) >= _MOST_FORMS:
                    self._routes = {}
                route = self._routes[key] = self._route(constants, inputs, tf32, packs)
            if isinstance(route, str):
                break
            if isinstance(results := self._run(route, key, constants, inputs), str):
                route = results
                break
            if results is not None:
                return results
        if self._verbose:
            names = ", ".join(dict.fromkeys(str(node.target) for node in self._region.operations))
            _say(f"leaves {names} to PyTorch: {route}")
        return self._region.eagerly(constants, inputs)

    def _run(
        self, route: _Route, key: object, constants: Tensors, inputs: Tensors
    ) -> Tensors | str | None:
        """The results, or why there are none. None if the weights cannot be kept packed."""
        positions, packed = route.built.plan.weights, None
        weights = [constants[i] for i in positions.values()]
        copies = self._packed.copies(weights) if weights else None
        if weights and not copies:
            return None
        try:
            kernel, packing = route.built.loaded
        except UnsupportedError as error:
            if route.built.plan.binding is None:
                self._routes[key] = str(error)
                return str(error)
            self._not_ranged, self._ranged, self._routes = str(error), {}, {}
            return self(constants, inputs)

        def pack(values: Tensors) -> object:
            return kernel.pack(dict(zip(positions, values, strict=True)))

        try:
            if copies and (packed := copies.get(packing, weights, pack)) is None:
                return None
            route.call = route.call or kernel.at(route.sizes, inputs)
            return route.call([*constants, *inputs], packed)
        except InputError as error:
            return str(error)

    def _route(
        self, constants: Tensors, inputs: Tensors, tf32: object, packs: bool
    ) -> _Route | str:
        """Or why there is none. A mistake in the options is raised."""
        region, options = self._region, self._options
        values, ranged = region.values(inputs), self._ranged.setdefault((tf32, packs), [])
        for built in reversed(ranged):
            if (found := built.plan.sizes_at(values)) is not None:
                return _Route(built, found)
        if self._device.type == "cpu":  # A GPU that we cannot serve is a refusal, not a mistake.
            host.resolve(*options.where(self._device))
        why = "its first call" if not self._routes else "a new shape"
        if ranged:
            why = f"sizes of {sorted(set(values.values()))} fit none of its ranges"
        try:
            plan = planned(region, options, constants, inputs, packs, self._not_ranged)
            built = _Built(plan, region, options, constants, why)
        except InputError as error:
            return str(error)
        if plan.binding is not None:
            ranged.append(built)
        return _Route(built, plan.sizes_at(values) or {})


def _say(news: str) -> None:
    sys.stderr.write(f"# tilewright {' '.join(news.split())}\n")
