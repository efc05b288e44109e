"""Which of a traced model's operations are ours, and why the others stay with PyTorch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import torch

from tilewright.frontends.graph.builder import Graph
from tilewright.frontends.graph.tensor import Tensor, stored_type
from tilewright.frontends.pytorch import int4
from tilewright.frontends.pytorch.options import BackendOptions
from tilewright.frontends.pytorch.quantized import widenings
from tilewright.frontends.pytorch.rules import SEVERAL
from tilewright.frontends.pytorch.symbols import (
    Symbol,
    converted,
    hint,
    holders,
    ranged,
    symbols_in,
)
from tilewright.frontends.pytorch.translate import (
    FREE,
    LAYERS,
    POINTWISE,
    Node,
    aten,
    translated,
)
from tilewright.frontends.pytorch.weights import can_watch
from tilewright.problems import tags
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.network import Network
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import MOST
from tilewright.problems.tensor import Layout, TensorSpec

Tensors = Sequence[torch.Tensor]
Forward = Callable[..., Tensors]

_TYPES = (
    *(torch.float32, torch.bfloat16, torch.float16),
    *(torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool),
)


class Support:
    """The nodes that are `taken`, those that are `free`, and the `reasons` of all others."""

    def __init__(self, nodes: list[Node], options: BackendOptions) -> None:
        operations = [node for node in nodes if node.op == "call_function"]
        given = {symbol: node.meta["val"] for symbol, node in holders(nodes[0].graph).items()}
        self.reasons = {n: why for n in operations if (why := _refusal(n, given, options))}
        for node in operations:  # The first of several results exists only inside a graph.
            if any(_picks_result(user) and user in self.reasons for user in node.users):
                self.reasons.setdefault(node, "its other results are used")
        for node in operations:
            if node.target == aten.embedding.default and node.args[1].op == "call_function":
                self.reasons.setdefault(node.args[1], "it gives indices, which each call checks")
        possible = [node for node in operations if node not in self.reasons]
        self.free = {n for n in possible if n.target in FREE and not _picks_result(n)}
        self.free |= widenings(possible)
        self.taken = {node for node in possible if node.target in LAYERS}
        light = [node for node in possible if node not in self.free and node not in self.taken]
        for node in (*reversed(light), *light, *reversed(light)):
            if not self.taken.isdisjoint((*self.sources(node), *self.readers(node))):
                self.taken.add(node)
        for node in filter(_picks_result, light):  # It goes where the results are made.
            (self.taken.add if node.args[0] in self.taken else self.taken.discard)(node)
        for node in light:
            if node not in self.taken:
                self.reasons[node] = "there is no layer beside it"

    def sources(self, node: Node) -> Iterator[Node]:
        """What it reads, looking through free nodes."""
        for source in node.all_input_nodes:
            yield from self.sources(source) if source in self.free else [source]

    def readers(self, node: Node) -> Iterator[Node]:
        for user in node.users:
            yield from self.readers(user) if user in self.free else [user]


def tag_of(tensor: torch.Tensor) -> str:
    """The order of a real or traced tensor's dimensions in memory."""
    shape, strides = tuple(map(hint, tensor.shape)), tuple(map(hint, tensor.stride()))
    return tags.write(TensorSpec(shape, stored_type(tensor.dtype), Layout(strides)).order)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a real or traced tensor has neither gaps nor repeats."""
    steps = sorted(zip(map(hint, tensor.stride()), map(hint, tensor.shape), strict=True))
    steps = [(stride, size) for stride, size in steps if size > 1]
    return all(stride == prod(n for _, n in steps[:i]) for i, (stride, _) in enumerate(steps))


def _picks_result(node: Node) -> bool:
    return bool(node.args) and isinstance(
        getattr(node.args[0], "meta", {}).get("val"), tuple | list
    )


def _refusal(node: Node, given: Mapping[Symbol, torch.SymInt], options: BackendOptions) -> str:
    """Found by translating it alone: at the sizes that were traced, and then over their ranges."""
    if not any(node.target in rules for rules in (LAYERS, POINTWISE, FREE)):
        return "there is no kernel for it"
    if _picks_result(node) and node.args[0].target in SEVERAL:
        return ""
    if node.target == aten.constant_pad_nd.default and not all(
        user.target == aten.convolution.default and node not in user.args[1:] for user in node.users
    ):
        return "only a convolution's padding is taken"
    if node.target == aten.embedding.default and not node.meta["val"].is_cpu:
        return "checking its indices would wait for the GPU"
    if node.target in int4.PRODUCTS and not (options.freeze or can_watch(node.meta["val"].device)):
        return "its weights would be unpacked in each call; set freeze"
    try:
        _alone(node, hint)
    except InputError as error:
        return str(error)
    symbols = symbols_in([*node.all_input_nodes, node])
    # A convolution is worth a build for each shape. For the rest, no call should wait.
    if not symbols or node.target == aten.convolution.default:
        return ""
    values = {symbol: hint(given[symbol]) for symbol in symbols if symbol in given}
    try:
        device, problems = _alone(node, partial(converted, binding=ranged(given, values, MOST)))
        for problem in problems:
            options.check(problem, device)
    except InputError as error:
        return f"its sizes change from call to call, and {error}"
    return ""


def _no_input(_: Node) -> object:
    raise UnsupportedError("it makes a tensor of a number that changes")


def _alone(node: Node, size: Callable[[Any], int]) -> tuple[torch.device, Iterable[Problem]]:
    """Where it runs, and its kernels. `size` gives what stands for a traced size."""
    graph, devices = Graph(), set()

    def stand_in(source: Node) -> object:
        value = source.meta.get("val")
        value = value[0] if isinstance(value, tuple | list) else value
        if not isinstance(value, torch.Tensor):
            if hint(value) is None:
                raise UnsupportedError("it depends on the values of a tensor")
            return size(value)
        shape = tuple(map(size, value.shape))
        if shape == (0,) and node.target == aten.cat.default and source is not node:
            return None
        if source.target == aten.scalar_tensor.default and value.dtype in _TYPES:
            devices.add(value.device)
            return translated(graph, source, _no_input)
        if value.dtype not in _TYPES or not shape or None in shape or value.layout != torch.strided:
            raise UnsupportedError(f"it has a tensor of {value.dtype} {list(shape)}")
        devices.add(value.device)
        return graph.input(f"input{len(values)}", shape, value.dtype, tag_of(value))

    values: dict[Node, object] = {}
    for source in (node, *node.all_input_nodes):
        values[source] = stand_in(source)
    result = translated(graph, node, values.__getitem__)
    network = graph.partition(dst=result) if isinstance(result, Tensor) else None
    if len(devices) != 1 or (device := devices.pop()).type not in ("cpu", "cuda"):
        raise UnsupportedError("it is not on one CPU or GPU")
    return device, network.kernels if isinstance(network, Network) else ()
