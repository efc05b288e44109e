"""Attention for which PyTorch has no fused kernel, and which its trace would spell out in f32."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch.fx.node import map_arg
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

from tilewright.frontends.pytorch.rules import LAYERS, aten
from tilewright.frontends.pytorch.translate import ATTENTIONS, Node, whole_attention

_ORIGINAL = aten.scaled_dot_product_attention.default


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    given = query, key, value, attn_mask, dropout_p, is_causal
    return scaled_dot_product_attention(*given, scale=scale, enable_gqa=enable_gqa).contiguous()


_OPERATOR = torch.library.custom_op("tilewright_backend::attention", _attention, mutates_args=())
_OPERATOR.register_fake(_attention)
UNFUSED = torch.ops.tilewright_backend.attention.default
"""PyTorch's function as one operation, which tracing leaves whole."""
LAYERS[UNFUSED] = whole_attention


def keep_attention_whole(module: torch.fx.GraphModule) -> None:
    """In Dynamo's graph, wherever it needs no gradient, dropout or cast."""
    for node in module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        if _is_spelled_out(node):
            node.target = UNFUSED
    module.recompile()


def _is_spelled_out(node: Node) -> bool:
    args, kwargs = map_arg((node.args, node.kwargs), lambda x: x.meta.get("example_value"))
    names, result = (each.name for each in _ORIGINAL._schema.arguments), node.meta["example_value"]
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    is_cast = any(given[name].dtype != result.dtype for name in ("query", "key", "value"))
    if result.requires_grad or given.get("dropout_p") or is_cast:
        return False
    with result.fake_mode, torch.no_grad(), _Seen() as seen:
        _ORIGINAL.decompose(*args, **kwargs)
    return not any(each in seen.operations for each in ATTENTIONS)


class _Seen(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.operations: set[object] = set()

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        self.operations.add(func)
        return func(*args, **kwargs or {})
