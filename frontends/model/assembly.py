"""A model while an importer builds it: a graph, its weights, and the names of its arguments."""

import keyword
import re
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial

import numpy as np

from tilewright.compiler import compile
from tilewright.frontends.graph.builder import RESERVED, Graph
from tilewright.frontends.graph.tensor import Tensor, reshaped, stored_as, stored_type
from tilewright.frontends.model.dimensions import GivenSizes, matched
from tilewright.frontends.model.quantization import Quantizer
from tilewright.frontends.model.rounding import Array as Array
from tilewright.problems import sizes, values
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.model import Model
from tilewright.problems.network import Network
from tilewright.problems.ports import Port

Requests = Iterable[Mapping[str, object]]

_LONGEST_NAME = 48
_MOST_NODES = 3


class Assembly:
    def __init__(
        self, label: str, quantize: str | None = None, calibration: Requests | None = None
    ) -> None:
        self._taken = {*RESERVED, *sizes.RESERVED, *keyword.kwlist}
        self.graph = Graph(self.identifier(label))
        self._weights: dict[str, Array] = {}
        self._inputs: dict[str, Port] = {}
        self._lacking: dict[str, list[str]] = {}
        if quantize:
            observe = None if calibration is None else partial(self._observed, calibration)
            self.graph.passes.append(Quantizer(quantize, self._weights, self.weight, observe))

    def identifier(self, text: str) -> str:
        """A new name like the text, for an argument or a size."""
        stem = re.sub("[^A-Za-z0-9]+", "_", text).strip("_")[-_LONGEST_NAME:]
        name = stem = stem if stem[:1].isalpha() else f"x{stem}"
        while name in self._taken:
            name = f"{stem}_{len(self._taken)}{'_' * (name != stem)}"
            stem = name
        self._taken.add(name)
        return name

    def matched(self, dimensions: Mapping[str, Sequence[str]], given: GivenSizes) -> dict[str, int]:
        """The size of each dynamic dimension that has one. Each comes with its places."""
        return matched(dimensions, given, self.identifier)

    def input(self, name: str, shape: Sequence[int], type: str) -> Tensor:
        """`type` is NumPy's name."""
        port = self._inputs[name] = Port(self.identifier(name), tuple(shape), type)
        return reshaped(self.graph.input(port.argument, shape or (1,), type), port.shape)

    def constant(self, name: str, array: Array) -> Tensor:
        """An array of objects holds sizes. One value is a number in the kernels that use it."""
        g = self.graph
        if array.dtype == object:
            return reshaped(g.concat([g.full((1,), each) for each in array.flat], 0), array.shape)
        type = stored_type(array.dtype)
        if array.size == 1:
            return g.full(array.shape, (int if type.is_integer else float)(array.item()), type)
        return self.weight(name, array)

    def weight(self, name: str, array: Array) -> Tensor:
        """A constant that is an argument of its kernels, even if it has one value."""
        type = stored_type(array.dtype)
        self._weights[argument := self.identifier(name)] = array.view(type.numpy)
        return self.graph.constant(argument, array.shape, type)

    def lacks(self, what: str, node: str) -> None:
        """Note what cannot be imported. `check` names all of it at once."""
        self._lacking.setdefault(what, []).append(node)

    def check(self) -> None:
        def line(what: str, nodes: list[str]) -> str:
            more = f" and {len(nodes) - _MOST_NODES} more" * (len(nodes) > _MOST_NODES)
            return f"\n  {what}: at {', '.join(map(repr, nodes[:_MOST_NODES]))}{more}"

        if self._lacking:
            lines = "".join(line(*entry) for entry in self._lacking.items())
            raise UnsupportedError(f"the model has operators that cannot be imported:{lines}")

    def model(self, outputs: Mapping[str, tuple[Tensor, str]]) -> Model:
        """Each output comes with NumPy's name for its type."""
        if not outputs:
            raise InputError("the model has no outputs")
        ports = {n: Port(self.identifier(n), x.shape, type) for n, (x, type) in outputs.items()}
        results = (stored_as(x, stored_type(type)) for x, type in outputs.values())
        network = self.graph.partition(
            **{port.argument: (x, "abx") for port, x in zip(ports.values(), results, strict=True)}
        )
        return self._with_weights(network, ports)

    def _observed(self, requests: Requests, tensors: Sequence[Tensor]) -> list[tuple[float, float]]:
        """The `Observer` that runs the float model on this CPU."""
        ports = {
            str(i): Port(self.identifier("seen"), x.shape, "float32") for i, x in enumerate(tensors)
        }
        (plain := copy(self.graph)).passes = []
        network = plain.partition(
            **dict(zip((p.argument for p in ports.values()), tensors, strict=True))
        )
        run, ends = compile(self._with_weights(network, ports)), []
        for position, request in enumerate(requests):
            with values.context(f"calibration request {position}"):
                if not isinstance(request, Mapping):
                    raise InputError(f"give a dict of inputs, not a {type(request).__name__}")
                seen = map(np.asarray, run(**request).values())
                ends.append([(x.min(initial=0), x.max(initial=0)) for x in seen])
                if not np.isfinite(ends[-1]).all():
                    raise InputError("it leads to NaN or infinity, which no scale can hold")
        if not ends:
            raise InputError("calibration needs one request or more")
        return [(float(each.min()), float(each.max())) for each in np.swapaxes(ends, 0, 1)]

    def _with_weights(self, network: Network, ports: Mapping[str, Port]) -> Model:
        read = {at.base for step in network.steps for _, at in step.places}
        weights = {name: array for name, array in self._weights.items() if name in read}
        arguments = ((n, s) for n, s in network.arguments if n in weights or n not in self._weights)
        network = replace(network, arguments=tuple(arguments), fixed=tuple(weights))
        limits = dict(network.limits)
        inputs = {n: p._replace(limits=limits.get(p.argument)) for n, p in self._inputs.items()}
        return Model(network, weights, inputs, ports)
