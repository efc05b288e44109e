"""The rules for the operators into which ONNX Runtime's optimizer fuses a transformer."""

from functools import partial

from tilewright.frontends.graph.builder import Graph
from tilewright.frontends.graph.tensor import Tensor
from tilewright.frontends.onnx.nodes import RULES, Node, require, rule


def biased(g: Graph, x: Tensor, bias: Tensor | None) -> Tensor:
    return g.binary("add", x, bias) if bias else x


def _skip_norm(is_centred: bool, g: Graph, n: Node) -> list[Tensor | None]:
    total = g.binary("add", biased(g, n[0], n.optional(3 + is_centred)), n[1])
    eps = n.get("epsilon", 1e-12)
    if is_centred:
        return [g.layer_norm(total, n[2], n.optional(3), eps=eps), None, None, total]
    return [g.rms_norm(total, n[2], eps=eps), None, None, total]


RULES |= {
    "com.microsoft.BiasGelu": lambda g, n: g.eltwise("gelu_erf", g.binary("add", n[0], n[1])),
    "com.microsoft.FastGelu": lambda g, n: g.eltwise("gelu_tanh", biased(g, n[0], n.optional(1))),
    "com.microsoft.QuickGelu": lambda g, n: g.eltwise("swish", n[0], n.get("alpha", 1.702)),
    "com.microsoft.SkipLayerNormalization": partial(_skip_norm, True),
    "com.microsoft.SkipSimplifiedLayerNormalization": partial(_skip_norm, False),
}


@rule("com.microsoft.EmbedLayerNormalization")
def _embeddings(g: Graph, n: Node) -> list[Tensor]:
    """The second result is how many tokens each sequence has."""
    total = g.embedding(n[3], n.optional(8) or g.arange(n[0].shape[1]))
    total = g.binary("add", g.embedding(n[2], n[0]), total)
    total = g.binary("add", total, g.embedding(n[4], n[1])) if n.has(1) else total
    mask = g.cast(n.optional(7) or g.full(n[0].shape, 0), "f32")
    lengths = g.cast(g.reshape(g.reduce("sum", mask, [1]), (-1,)), "s32")
    return [g.layer_norm(total, n[5], n[6], eps=n.get("epsilon", 1e-12)), lengths, total]


@rule("com.microsoft.Attention")
def _attention(g: Graph, n: Node) -> Tensor:
    require(not n.has(4) and not n.get("do_rotary", 0), "a past state or rotary embedding")
    require(not n.get("past_present_share_buffer", 0), "a past state")
    whole = biased(g, g.matmul(n[0], n[1]), n.optional(2))
    a, b, _ = n.get("qkv_hidden_sizes", [whole.shape[-1] // 3] * 3)
    parts = [g.slice(whole, -1, *ends) for ends in ((0, a), (a, a + b), (a + b, None))]
    return attention_in_heads(g, n, parts, n.optional(3), n.optional(5))


@rule("com.microsoft.MultiHeadAttention")
def _multi_head_attention(g: Graph, n: Node) -> Tensor:
    require(not n.has(6) and all(len(n[i].shape) == 3 for i in range(3)), "a past or packed input")
    parts, start = [n[0], n[1], n[2]], 0
    for i, x in enumerate(parts if n.has(3) else ()):
        parts[i] = g.binary("add", x, g.slice(n[3], 0, start, start := start + x.shape[-1]))
    return attention_in_heads(g, n, parts, n.optional(4), n.optional(5))


def attention_in_heads(
    g: Graph, n: Node, parts: list[Tensor], seen: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Attention over [batch, length, heads * size]. `seen` has lengths, or a 1 for each key."""
    heads, (batch, length, _) = n.get("num_heads"), parts[0].shape
    q, k, v = (g.permute(g.reshape(x, (*x.shape[:2], heads, -1)), (0, 2, 1, 3)) for x in parts)
    keys = g.arange(k.shape[2])
    if seen:
        require(seen.shape[0] == batch and len(seen.shape) <= 3, "this form of mask")
        seen = seen if seen.shape[1:] else g.compare("lt", keys, g.reshape(seen, (batch, 1)))
        seen = g.reshape(seen, (batch, 1, -1, k.shape[2]))
        bias = biased(g, g.where(seen, 0.0, n.get("mask_filter_value", -10000.0)), bias)
    if n.get("unidirectional", 0):
        before = g.compare("le", keys, g.positions(q, 2))
        bias = biased(g, g.where(before, 0.0, float("-inf")), bias)
    result = g.attention(q, k, v, bias, scale=n.get("scale", 0.0) or None)
    return g.reshape(g.permute(result, (0, 2, 1, 3)), (batch, length, -1))


@rule("com.microsoft.RotaryEmbedding")
def _rotary(g: Graph, n: Node) -> Tensor:
    x, at, side_by_side = n[0], n[1], bool(n.get("interleaved", 0))
    require(not n.get("is_packed_batching", 0) and n.get("scale", 1.0) == 1, "packing or a scale")
    is_flat = len(x.shape) == 3
    if is_flat:
        heads = n.get("num_heads", 0) or x.shape[2] // (2 * n[2].shape[1])
        x = g.permute(g.reshape(x, (*x.shape[:2], heads, -1)), (0, 2, 1, 3))
    at = at if len(at.shape) == 2 else g.binary("add", g.arange(x.shape[2]), at)

    def table(cache: Tensor) -> Tensor:
        rows = g.reshape(g.embedding(cache, at), (-1, 1, x.shape[2], cache.shape[1], 1))
        rows = g.concat([rows, rows], -1 if side_by_side else -2)
        return g.reshape(rows, (*rows.shape[:3], -1))

    y = g.rotary(x, table(n[2]), table(n[3]), interleaved=side_by_side)
    return g.reshape(g.permute(y, (0, 2, 1, 3)), n[0].shape) if is_flat else y
