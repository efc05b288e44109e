"""The graph that serves a region's calls: over ranges of sizes if it can, or else for one shape."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tilewright.frontends.pytorch.canonical import canonical
from tilewright.frontends.pytorch.options import BackendOptions
from tilewright.frontends.pytorch.regions import Region
from tilewright.frontends.pytorch.support import Tensors
from tilewright.frontends.pytorch.symbols import Binding, ranged
from tilewright.problems import sizes
from tilewright.problems.errors import InputError
from tilewright.problems.network import Network

_FLOORS = (1, 8, 32, 128, sizes.MOST)
"""Where ranges may begin. A convolution's window does not fit the smallest images."""


@dataclass(frozen=True, eq=False)
class Plan:
    """`binding` has the size that stands for each symbol. Without one, the plan is for one shape,
    and `reason` says why, if the region has symbols."""

    network: Network
    binding: Binding | None = None
    reason: str = ""

    def sizes_at(self, values: Binding) -> dict[str, int] | None:
        """The graph's sizes when the symbols have these values. None if it does not serve them."""
        found: dict[str, int] = {}
        for symbol, size in (self.binding or {}).items():
            if isinstance(size, sizes.Size):
                ((name, each),) = size.ranges.items()
                size = found.setdefault(name, min(max(values[symbol], each.low), each.high))
            if size != values[symbol]:
                return None
        within = (r.low <= sizes.evaluated(size, found) <= r.high for size, r in self._limits)
        return found if all(within) else None

    @cached_property
    def _limits(self) -> set[tuple[int, sizes.Range]]:
        return {(n, s.problem.ranges[name]) for s in self.network.steps for name, n in s.sizes}

    @cached_property
    def weights(self) -> Mapping[str, int]:
        """The constants that packing reads, with their positions. Calls read the rest in place."""
        read = (
            place.base
            for step in self.network.steps
            for name, place in step.places
            if step.constant or name in step.problem.constants
        )
        return {name: int(name[1:]) for name in read if name in self.network.constants}


def planned(
    region: Region,
    options: BackendOptions,
    constants: Tensors,
    inputs: Tensors,
    packs: bool,
    reason: str = "",
) -> Plan:
    """For one shape, given a `reason`. Raises InputError if there is no graph for these tensors."""

    def checked(network: Network) -> Network:
        for problem in dict.fromkeys(step.problem for step in network.steps):
            options.check(problem, region.device)
        return network

    values = region.values(inputs)
    traced = {symbol: region.inputs[i].meta["val"] for symbol, i in region.symbols.items()}
    bindings = dict.fromkeys(tuple(ranged(traced, values, floor).items()) for floor in _FLOORS)
    for binding in map(dict, bindings) if (values or region.dynamic) and not reason else ():
        try:
            network = region.problem(constants, inputs, options.winograd, packs, binding)
            if (plan := Plan(checked(canonical(network)), binding)).sizes_at(values) is not None:
                return plan
            reason = "its sizes are beyond every range"
        except InputError as error:
            reason = str(error)
    return Plan(checked(region.problem(constants, inputs, options.winograd, packs)), None, reason)
