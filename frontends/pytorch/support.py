"""Which of a traced model's operations are ours, and why the others stay with PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from math import prod

import torch

from tilewright.frontends.graph.builder import Graph
from tilewright.frontends.graph.tensor import Tensor
from tilewright.frontends.pytorch.translate import (
    ATTENTIONS,
    FREE,
    LAYERS,
    POINTWISE,
    Node,
    aten,
    translated,
)
from tilewright.problems import tags
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.tensor import Layout, TensorSpec
from tilewright.problems.typed import type_from

Tensors = Sequence[torch.Tensor]
Forward = Callable[..., Tensors]

_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class Support:
    """The nodes that are `taken`, those that are `free`, and the `reasons` of all others."""

    def __init__(self, nodes: list[Node]) -> None:
        operations = [node for node in nodes if node.op == "call_function"]
        self.reasons = {node: why for node in operations if (why := _refusal(node))}
        for node in operations:  # The first of several results exists only inside a graph.
            if any(_picks_result(user) and user in self.reasons for user in node.users):
                self.reasons.setdefault(node, "its other results are used")
        possible = [node for node in operations if node not in self.reasons]
        self.free = {n for n in possible if n.target in FREE and not _picks_result(n)}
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


def hint(size: int | torch.SymInt) -> int:
    """A size as it was when the model was traced."""
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat) else size


def tag_of(tensor: torch.Tensor) -> str:
    """The order of a real or traced tensor's dimensions in memory."""
    shape, strides = tuple(map(hint, tensor.shape)), tuple(map(hint, tensor.stride()))
    return tags.write(TensorSpec(shape, type_from(tensor.dtype), Layout(strides)).order)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a real or traced tensor has neither gaps nor repeats."""
    steps = sorted(zip(map(hint, tensor.stride()), map(hint, tensor.shape), strict=True))
    steps = [(stride, size) for stride, size in steps if size > 1]
    return all(stride == prod(n for _, n in steps[:i]) for i, (stride, _) in enumerate(steps))


def _picks_result(node: Node) -> bool:
    return bool(node.args) and isinstance(
        getattr(node.args[0], "meta", {}).get("val"), tuple | list
    )


def _refusal(node: Node) -> str:
    """Found by translating it alone, at the sizes that were traced."""
    if not any(node.target in rules for rules in (LAYERS, POINTWISE, FREE)):
        return "there is no kernel for it"
    if node.target == aten.constant_pad_nd.default and not all(
        user.target == aten.convolution.default and node not in user.args[1:] for user in node.users
    ):
        return "only a convolution's padding is taken"
    if _grows(node):
        return "its length changes from call to call"
    graph, devices = Graph(), set()

    def stand_in(source: Node) -> object:
        value = source.meta.get("val")
        value = value[0] if isinstance(value, tuple | list) else value
        if not isinstance(value, torch.Tensor):
            if hint(value) is None:
                raise UnsupportedError("it depends on the values of a tensor")
            return hint(value)
        shape = tuple(map(hint, value.shape))
        if shape == (0,) and node.target == aten.cat.default and source is not node:
            return None
        if value.dtype not in _TYPES or not shape or None in shape or value.layout != torch.strided:
            raise UnsupportedError(f"it has a tensor of {value.dtype} {list(shape)}")
        devices.add(value.device)
        return graph.input(f"input{len(values)}", shape, value.dtype, tag_of(value))

    values: dict[Node, object] = {}
    try:
        for source in (node, *node.all_input_nodes):
            values[source] = stand_in(source)
        if isinstance(result := translated(graph, node, values.__getitem__), Tensor):
            graph.partition(dst=result)
    except InputError as error:
        return str(error)
    same = len(devices) == 1 and devices.pop().type in ("cpu", "cuda")
    return "" if same else "it is not on one CPU or GPU"


def _grows(node: Node) -> bool:
    """Whether it extends or reads a cache of keys, whose every length would need new kernels."""

    def varies(tensor: Node, dim: int) -> bool:
        return isinstance(tensor.meta["val"].shape[dim], torch.SymInt)

    if node.target in ATTENTIONS:
        return varies(node.args[1], 2) and not varies(node.args[0], 2)
    if node.target == aten.cat.default:
        dim, parts = (*node.args, 0)[1], (p for p in node.args[0] if p.meta["val"].dim() > 1)
        return len({varies(part, dim) for part in parts}) > 1
    return False
