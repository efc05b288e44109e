"""Cutting a traced model into regions, each of which is one graph, and PyTorch's work between."""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.frontends.graph.builder import Graph
from tilewright.frontends.pytorch.options import tf32_layers
from tilewright.frontends.pytorch.rewrites import is_dynamic
from tilewright.frontends.pytorch.support import Forward, Support, Tensors, tag_of
from tilewright.frontends.pytorch.symbols import Binding, Symbol, converted, holders, symbols_in
from tilewright.frontends.pytorch.translate import FREE, Node, as_rows, rms_norm_at, translated
from tilewright.problems.network import Network


@dataclass(frozen=True)
class Region:
    """`nodes` make the `outputs` from `constants` and other `inputs`, which may be sizes.

    `symbols` has the position of the input that gives each symbolic size. A `dynamic` region may
    have none, and still shares its kernels with the traces that do.
    """

    nodes: Sequence[Node]
    constants: Sequence[Node]
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    symbols: Mapping[Symbol, int]
    dynamic: bool

    @property
    def device(self) -> torch.device:
        return self.outputs[0].meta["val"].device

    @property
    def operations(self) -> list[Node]:
        """The nodes that do work, without views and the like."""
        return [node for node in self.nodes if node.target not in FREE]

    def values(self, inputs: Tensors) -> Binding:
        return {symbol: inputs[i] for symbol, i in self.symbols.items()}

    def problem(
        self,
        constants: Tensors,
        inputs: Tensors,
        winograd: bool,
        packs: bool = True,
        binding: Binding | None = None,
    ) -> Network:
        """For these tensors, or those that lie as they do and have the sizes of a `binding`. Its
        arguments are c0, c1..., x0, x1... and y0, y1...

        Unless it `packs` the constants, they are inputs, which kernels read in place if they can.
        """
        graph, values = Graph(winograd=winograd, tf32=tf32_layers(self.device)), dict[Node, Any]()
        for kind, nodes, given in (("c", self.constants, constants), ("x", self.inputs, inputs)):
            declare = graph.constant if kind == "c" and packs else graph.input
            for i, (node, value) in enumerate(zip(nodes, given, strict=True)):
                traced = value if binding is None else node.meta["val"]
                if isinstance(value, torch.Tensor):
                    shape = [converted(n, binding or {}) for n in traced.shape]
                    described = shape, value.dtype, tag_of(value)
                    values[node] = None if 0 in shape else declare(f"{kind}{i}", *described)
                else:
                    values[node] = converted(traced, binding or {})
        for node in self.nodes:
            if (found := rms_norm_at(node)) and found[0] in values:
                x = values[found[0]]
                norm = graph.reshape(graph.rms_norm(as_rows(graph, x), eps=found[1]), x.shape)
                values[node] = graph.cast(norm, node.meta["val"].dtype)
            else:
                values[node] = translated(graph, node, values.__getitem__)
        # What PyTorch does with a result may depend on the strides that it was traced with.
        results = ((values[node], tag_of(node.meta["val"])) for node in self.outputs)
        network = graph.partition(**{f"y{i}": result for i, result in enumerate(results)})
        assert isinstance(network, Network)
        return network

    def eagerly(self, constants: Tensors, inputs: Tensors) -> list[torch.Tensor]:
        """The outputs, by PyTorch's own kernels."""
        values = dict(zip((*self.constants, *self.inputs), (*constants, *inputs), strict=True))
        for node in self.nodes:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
        return [values[node] for node in self.outputs]


def rewritten(
    module: torch.fx.GraphModule,
    support: Support,
    constants: Collection[Node],
    runner: Callable[[Region], Forward],
) -> torch.fx.GraphModule:
    """The module, with a call of `runner(region)(constants, inputs)` in place of each region."""
    nodes, graph, moved = list(module.graph.nodes), torch.fx.Graph(), dict[Node, Node]()
    for stage in _stages(nodes, support):
        members = [node for node in stage if node in support.taken]
        for node in stage:
            if node not in support.taken:
                _copy(node, graph, moved)
        if members:
            region = _region(members, nodes, support, constants)
            for node in (*region.constants, *region.inputs):
                _copy(node, graph, moved)
            arguments = ([moved[n] for n in each] for each in (region.constants, region.inputs))
            results = graph.call_function(_named(runner(region)), tuple(arguments))
            for i, node in enumerate(region.outputs):
                moved[node] = graph.call_function(operator.getitem, (results, i))
    _copy(nodes[-1], graph, moved)
    return torch.fx.GraphModule(module, graph)


def _stages(nodes: Sequence[Node], support: Support) -> list[list[Node]]:
    """In each, PyTorch's nodes run first, then ours. Every node goes as early as it can."""
    levels: dict[Node, int] = {}
    stages, impure = defaultdict(list), 0
    for node in nodes[:-1]:
        if node not in support.free:
            waits = node not in support.taken
            sources = support.sources(node)
            level = max((levels[s] + (waits and s in support.taken) for s in sources), default=0)
            if node.op == "call_function" and node.is_impure():  # Random numbers keep their order.
                level = impure = max(level, impure)
            levels[node] = level
            stages[level].append(node)
    return [stages[level] for level in sorted(stages)]


def _region(
    members: Sequence[Node], nodes: Sequence[Node], support: Support, constants: Collection[Node]
) -> Region:
    inside, waiting = set(members), list(members)
    while waiting:
        free = [n for n in waiting.pop().all_input_nodes if n in support.free and n not in inside]
        inside.update(free)
        waiting += free
    read = dict.fromkeys(n for m in members for n in support.sources(m) if n not in inside)
    given, inputs = holders(nodes[0].graph), [node for node in read if node not in constants]
    symbols = {symbol: given[symbol] for symbol in symbols_in(inputs) if symbol in given}
    inputs = list(dict.fromkeys([*inputs, *symbols.values()]))
    return Region(
        [node for node in nodes if node in inside],
        [node for node in read if node in constants],
        inputs,
        [node for node in members if not inside.issuperset(support.readers(node))],
        {symbol: inputs.index(node) for symbol, node in symbols.items()},
        is_dynamic(),
    )


def _copy(node: Node, graph: torch.fx.Graph, moved: dict[Node, Node]) -> Node:
    """Copies the free nodes that it reads as well, when they are first needed."""
    if node not in moved:
        moved[node] = graph.node_copy(node, lambda source: _copy(source, graph, moved))
    return moved[node]


def _named(run: Forward) -> Forward:
    """fx wants a function with a name."""

    def region(constants: Tensors, inputs: Tensors) -> Tensors:
        return run(constants, inputs)

    return region
