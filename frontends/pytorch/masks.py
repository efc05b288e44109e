"""Attention's masks. A traced model converts one for each layer, even if it hides nothing."""

import operator
from functools import cache
from typing import Any

import torch
from torch.fx.node import map_arg

from tilewright.frontends.pytorch.translate import Node, aten, mask_of

_ATTENTION = torch.nn.functional.scaled_dot_product_attention
_PURE = (torch.arange, torch.ones, operator.add, operator.ge, operator.getitem, "expand", "to")
"""Steps of Dynamo's graphs that are safe to run while compiling."""
_CONVERSIONS = (
    *(aten.scalar_tensor.default, aten.where.self, aten.constant_pad_nd.default),
    *(aten.slice.Tensor, aten.expand.default),
)
"""What PyTorch applies to a boolean mask."""


def drop_idle_masks(module: torch.fx.GraphModule) -> None:
    """In Dynamo's graph, before a mask's strides can make PyTorch choose unfused attention."""

    @cache
    def known(node: Node) -> Any:
        """Its value, if that depends on no input and on no size that may change."""
        sources = node.all_input_nodes
        if not _is_pure(node) or _may_change(node) or any(known(n) is None for n in sources):
            return None
        args, kwargs = map_arg((node.args, node.kwargs), known)
        method = node.op == "call_method"
        return (getattr(torch.Tensor, node.target) if method else node.target)(*args, **kwargs)

    for node in module.graph.find_nodes(op="call_function", target=_ATTENTION):
        mask = node.kwargs.get("attn_mask", (*node.args, *[None] * 4)[3])
        value = mask and known(mask)
        if value is not None and value.dtype == torch.bool and value.all():
            if "attn_mask" in node.kwargs:
                node.update_kwarg("attn_mask", None)
            else:
                node.update_arg(3, None)
    module.recompile()


def share_masks(graph: torch.fx.Graph) -> None:
    """In a graph of ATen's operations, convert each mask only once."""
    first: dict[str, Node] = {}
    for node in graph.nodes:
        if mask := mask_of(node):
            node.replace_input_with(mask, first.setdefault(repr(_recipe(mask)), mask))
    for node in reversed(graph.nodes):
        if node.target in _CONVERSIONS and not node.users:
            graph.erase_node(node)


def _is_pure(node: Node) -> bool:
    return node.op.startswith("call") and node.target in _PURE and "out" not in node.kwargs


def _may_change(node: Node) -> bool:
    """Whether it, or what may be a view of it, reaches a step that could write."""
    others = (user for user in node.users if user.target is not _ATTENTION)
    return any(not _is_pure(user) or _may_change(user) for user in others)


def _recipe(node: Node) -> object:
    if node.target not in _CONVERSIONS:
        return node
    return node.target, map_arg((node.args, node.kwargs), _recipe)
