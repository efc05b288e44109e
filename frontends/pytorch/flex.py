"""PyTorch's `flex_attention`, as a layer like any other. Its operators are in flex_operators.py."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tilewright.frontends.graph.builder import Graph
from tilewright.frontends.graph.tensor import Tensor
from tilewright.frontends.pytorch.rules import LAYERS, aten, rule
from tilewright.frontends.pytorch.symbols import hint

_NO_BLOCKS = 1 << 30
"""The size of the one block that stands for no `BlockMask`."""
_LISTS = slice(2, 6)
"""Where a `BlockMask`'s tuple has the count and the indices of the mixed blocks, then the full."""


def flex_attention(*given: Any, order: Sequence[int]) -> Any:
    """Takes the place of PyTorch's own, which it calls wherever the back end does not. Its captured
    tensors all have a dimension, and `order` is that of the result's dimensions in memory."""
    *rest, of_score, of_mask = given

    def restored(module: torch.fx.GraphModule, captured: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        parameters = module.graph.find_nodes(op="placeholder")
        traced = [node.meta["val"] for node in parameters[len(parameters) - len(captured) :]]
        return tuple(
            x.reshape(x.shape if was.ndim else ()) if torch.is_tensor(was) else x.item()
            for x, was in zip(captured, traced, strict=True)
        )

    captured = restored(rest[3], of_score), restored(rest[4][-1], of_mask)
    return torch.ops.higher_order.flex_attention(*rest, *captured)


def restate_flex_attention(module: torch.fx.GraphModule) -> None:
    """In a graph of ATen's operations, with only such arguments as a region can take."""
    graph, found = module.graph, [n for n in module.graph.nodes if _is_flex_attention(n)]
    for node in found:
        q, k, v, score, blocks, scale, options, *captured = node.args
        for function in (score, blocks[-1]):
            function.meta["val"] = getattr(module, function.target)
        # int() makes Dynamo guard on a symbol.
        size = [int(n.meta["val"]) if isinstance(n, torch.fx.Node) else n for n in blocks[-3:-1]]
        kept = [None] * (len(blocks) - 3)
        if size != [_NO_BLOCKS] * 2:
            kept[_LISTS] = blocks[_LISTS]
        result = node.meta["val"][0]
        with graph.inserting_before(node):
            captured = [tuple(_with_dimension(graph, x, result) for x in each) for each in captured]
        order = sorted(range(4), key=lambda d: -hint(result.stride(d)))
        node.target, node.kwargs = flex_attention, {"order": order}
        node.args = q, k, v, score, (*kept, *size, blocks[-1]), scale, options, *captured
    if found:
        graph.eliminate_dead_code()


def _is_flex_attention(node: torch.fx.Node) -> bool:
    is_higher = isinstance(node.target, torch._ops.HigherOrderOperator)
    return is_higher and node.target.name() == "flex_attention"


def _with_dimension(graph: torch.fx.Graph, x: Any, like: torch.Tensor) -> torch.fx.Node:
    """A captured tensor or number. A number is data, so that one kernel serves all its values."""
    traced = x.meta["val"] if isinstance(x, torch.fx.Node) else x
    if torch.is_tensor(traced) and traced.ndim:
        return x
    if torch.is_tensor(traced):
        node = graph.call_function(aten.view.default, (x, [1]))
    else:
        dtype = torch.float32 if isinstance(traced, float | torch.SymFloat) else torch.int64
        node = graph.call_function(
            aten.full.default, ([1], x), {"dtype": dtype, "device": like.device}
        )
    with like.fake_mode:
        args = torch.fx.node.map_arg(node.args, lambda source: source.meta["val"])
        node.meta["val"] = node.target(*args, **node.kwargs)
    return node


@rule(LAYERS, flex_attention)
def _flex_attention(
    g: Graph,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score: torch.fx.GraphModule,
    blocks: Sequence[Any],
    scale: float,
    _: Mapping[str, object],
    *captured: Sequence[Tensor],
    order: Sequence[int],
) -> Tensor:
    from tilewright.frontends.pytorch.flex_operators import attended, block_states  # It needs TVM.

    lists, size = [each for each in blocks[_LISTS] if each is not None], tuple(blocks[-3:-1])
    states = [block_states(k, lists, size[1])] if lists else []
    tensors = [q, k, v, *captured[0], *captured[1], *states]
    return attended(g, tensors, score, blocks[-1], scale, size if lists else None, tuple(order))
