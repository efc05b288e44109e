"""ATen operations as those of a graph, and the rules for the layers among them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from tilewright.frontends.graph.builder import Graph
from tilewright.frontends.graph.tensor import Tensor, axis_of, ranked, stored_as, stored_type
from tilewright.frontends.pytorch import indexing, int4, quantized  # noqa: F401 - they register
from tilewright.frontends.pytorch.arithmetic import BITWISE, add
from tilewright.frontends.pytorch.rules import FREE as FREE
from tilewright.frontends.pytorch.rules import LARGEST, OTHERS, Rule, require, rule
from tilewright.frontends.pytorch.rules import LAYERS as LAYERS
from tilewright.frontends.pytorch.rules import POINTWISE as POINTWISE
from tilewright.frontends.pytorch.rules import aten as aten
from tilewright.problems.dtypes import DType
from tilewright.problems.sizes import ranges_in

Node: TypeAlias = torch.fx.Node

ATTENTIONS = (
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
)


def translated(graph: Graph, node: Node, value: Callable[[Node], object]) -> Tensor:
    """A node's result, given the `value` of each node that it reads. Of several, only the first."""
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), value)
    if isinstance(node.target, torch._ops.OpOverload):
        args, kwargs = _by_schema(node.target, args, kwargs)
    found, traced = rule_for(node.target), node.meta["val"]
    assert found is not None
    dtype = (traced[0] if isinstance(traced, tuple | list) else traced).dtype
    require(node.target not in BITWISE or dtype == torch.bool, "bitwise arithmetic")
    result = found(graph, *args, **kwargs)
    if dtype == torch.bool and node.target in (aten.add.Tensor, aten.add.Scalar):
        return graph.cast(result, dtype)
    return stored_as(result, stored_type(dtype))


def rule_for(target: object) -> Rule | None:
    return next((t[target] for t in (LAYERS, POINTWISE, FREE, OTHERS) if target in t), None)


def mask_of(node: Node) -> Node | None:
    """The node that makes an attention's mask, if there is one."""
    if node.target not in ATTENTIONS:
        return None
    mask = node.kwargs.get("attn_mask", (*node.args, None)[3])
    return mask if isinstance(mask, torch.fx.Node) else None


def _by_schema(
    target: torch._ops.OpOverload, args: Sequence[object], kwargs: dict[str, object]
) -> tuple[list[object], dict[str, object]]:
    """With defaults, and by position where the schema allows. Attention's go by name."""
    schema = target._schema.arguments
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    named = {each.name: given.get(each.name, each.default_value) for each in schema}
    for number in named.values():
        if isinstance(number, int | float) and math.isfinite(number) and number:
            require(2**-126 <= abs(number) <= LARGEST, f"the number {number}, outside f32,")
    placed = [] if target in ATTENTIONS else [each.name for each in schema if not each.kwarg_only]
    return [named.pop(name) for name in placed], named


def _each(sizes: Sequence[int], image: Tensor) -> list[int]:
    """ATen lets one size stand for every axis."""
    return list(sizes) * ((len(image.shape) - 2) // len(sizes))


# ---- Layers ----

LAYERS[aten.mm.default] = LAYERS[aten.bmm.default] = Graph.matmul


@rule(LAYERS, aten.addmm.default, aten.baddbmm.default)
def _addmm(g: Graph, bias: Tensor, x: Tensor, w: Tensor, beta: float, alpha: float) -> Tensor:
    require(alpha, "an alpha of 0")  # PyTorch then need not read x and w.
    product = g.matmul(x, w)
    product = g.binary("mul", product if beta == 1 else stored_as(product, DType.F32), alpha)
    return add(g, product, bias, beta) if beta else product


@rule(LAYERS, aten.convolution.default)
def _convolution(g: Graph, x: Tensor, w: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    stride, padding, dilation, transposed, extra, groups = rest
    steps, sides, gaps = (_each(each, x) for each in (stride, padding, dilation))
    if transposed:
        how = {"stride": steps, "dilation": gaps, "output_padding": _each(extra, x)}
        return g.deconv(x, w, bias, padding=sides, groups=groups, **how)
    return g.conv(x, w, bias, stride=steps, padding=sides, dilation=gaps, groups=groups)


@rule(LAYERS, *ATTENTIONS)
def _attention(g: Graph, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    require(not options.get("dropout_p"), "attention with dropout")
    mask = options.get("attn_mask") or options.get("attn_bias")
    how = {name: options[name] for name in ("is_causal", "scale")}
    return g.attention(query, key, value, mask, bottom_right="bottom_right" in options, **how)


@rule(OTHERS, aten.scaled_dot_product_attention.default)
def whole_attention(g: Graph, *given: Any, scale: float | None, **_: object) -> Tensor:
    """Of any rank. Leading dimensions broadcast, and those before the heads become one."""
    query, key, value, mask, dropout, is_causal = given
    require(not dropout, "attention with dropout")
    rank = max(len(x.shape) for x in (query, key, value))
    tensors = [ranked(x, max(rank, 4)) for x in (query, key, value)]
    *samples, heads = (
        next((n for n in sizes if n != 1), 1)
        for sizes in zip(*(x.shape[:-2] for x in tensors), strict=True)
    )

    def merged(x: Tensor, heads: int = -1) -> Tensor:
        x = g.expand(x, (*samples, heads, -1, -1))
        return g.reshape(x, (math.prod(samples), *x.shape[-3:]))

    if mask and len(mask.shape) >= 4 and rank > 4:
        mask = merged(mask)
    q, k, v = merged(tensors[0], heads), *map(merged, tensors[1:])
    result = g.attention(q, k, v, mask, is_causal=is_causal, scale=scale)
    return g.reshape(result, (*samples, *result.shape[1:])[-rank:])


# Of the four, only this one aligns a causal mask with the last key.
LAYERS[aten._scaled_dot_product_flash_attention.default] = partial(_attention, bottom_right=True)


def _pool(
    alg: str,
    g: Graph,
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    **more: Any,
) -> Tensor:
    require(len(x.shape) == 4, "pooling without a batch")
    sizes, steps = _each(kernel, x), _each(stride or kernel, x)
    return g.pool(alg, x, sizes, stride=steps, padding=_each(padding, x), **more)


@rule(LAYERS, aten.max_pool2d_with_indices.default)
def _max_pool(g: Graph, x: Tensor, kernel: Sequence[int], *given: Any) -> Tensor:
    stride, padding, dilation, ceil_mode = given
    # Where a window may miss the image, ours gives the least finite value in place of -inf.
    is_padded = any(padding) or ceil_mode
    require(max(dilation) == 1 or not is_padded, "pooling with both dilation and padding")
    return _pool(
        "max", g, x, kernel, stride, padding, dilation=_each(dilation, x), ceil_mode=ceil_mode
    )


@rule(LAYERS, aten.avg_pool2d.default)
def _average_pool(g: Graph, x: Tensor, kernel: Sequence[int], *given: Any) -> Tensor:
    stride, padding, ceil_mode, counts_padding, divisor = given
    require(divisor is None, "divisor_override")
    alg = "avg_p" if counts_padding else "avg_np"
    return _pool(alg, g, x, kernel, stride, padding, ceil_mode=ceil_mode)


@rule(OTHERS, aten._adaptive_avg_pool2d.default)
def _adaptive_pool(g: Graph, x: Tensor, size: Sequence[int]) -> Tensor:
    kernel, rest = zip(*map(divmod, map(int, x.shape[-2:]), size), strict=True)
    require(not any(rest), "windows of unequal sizes")
    return _pool("avg_np", g, x, kernel, kernel, [0])


def _reduce(
    alg: str,
    g: Graph,
    x: Tensor,
    dims: Sequence[int] | int | None = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    listed = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    axes = {axis_of(x, dim) for dim in listed}
    if alg in ("any", "all"):
        x, alg = g.cast(g.cast(x, bool), "f32"), "max" if alg == "any" else "min"
    if alg == "argmax":
        result = g.argmax(x, *axes) if len(axes) == 1 else g.argmax(g.reshape(x, (-1,)))
    else:
        result = g.reduce(alg, g.cast(x, dtype or x.type), list(axes))
    kept = [1 if d in axes else size for d, size in enumerate(x.shape) if keepdim or d not in axes]
    return g.reshape(result, kept)


for _alg, _targets in {
    "mean": [aten.mean.default],
    "max": [aten.amax.default, aten.max.default],
    "min": [aten.amin.default, aten.min.default],
    "any": [aten.any.default, aten.any.dim, aten.any.dims],
    "all": [aten.all.default, aten.all.dim, aten.all.dims],
    "argmax": [aten.argmax.default],
}.items():
    OTHERS |= dict.fromkeys(_targets, partial(_reduce, _alg))
# With these, a layer and the quantization of its input are one region.
for _target in (aten.amax, aten.amin, aten.round):
    POINTWISE[_target.default] = OTHERS.pop(_target.default)
POINTWISE[aten.zeros_like.default] = lambda g, x, **_: g.full(x.shape, 0, x.type)
LAYERS[aten.mean.dim] = partial(_reduce, "mean")
LAYERS[aten.sum.dim_IntList] = partial(_reduce, "sum")
LAYERS[aten._softmax.default] = lambda g, x, dim, _: g.softmax(x, dim)
LAYERS[aten._log_softmax.default] = lambda g, x, dim, _: g.softmax(x, dim, log=True)


@rule(LAYERS, aten.native_layer_norm.default)
def _layer_norm(
    g: Graph,
    x: Tensor,
    shape: Sequence[int],
    scale: Tensor | None,
    shift: Tensor | None,
    eps: float,
) -> Tensor:
    rows = g.reshape(x, (*x.shape[: -len(shape)], math.prod(shape)))
    scale, shift = (each and g.reshape(each, (-1,)) for each in (scale, shift))
    return g.reshape(g.layer_norm(as_rows(g, rows), scale, shift, eps=eps), x.shape)


@rule(OTHERS, aten.native_group_norm.default)
def _group_norm(
    g: Graph, x: Tensor, scale: Tensor | None, shift: Tensor | None, *rest: Any
) -> Tensor:
    return g.group_norm(x, rest[-2], scale, shift, eps=rest[-1])


@rule(OTHERS, aten.linalg_vector_norm.default)
def _vector_norm(g: Graph, x: Tensor, order: float, *rest: Any, dtype: object) -> Tensor:
    require(order in (1, 2), f"a norm of order {order}")
    total = _reduce(
        "sum", g, g.eltwise("abs" if order == 1 else "square", stored_as(x, DType.F32)), *rest
    )
    return total if order == 1 else g.eltwise("sqrt", total)


def as_rows(g: Graph, x: Tensor) -> Tensor:
    """A matrix if it has run-time sizes, so that one kernel serves whichever of them vary."""
    return g.reshape(x, (-1, x.shape[-1])) if ranges_in(x.shape) else x


def rms_norm_at(node: Node) -> tuple[Node, float] | None:
    """x and eps, if the node is `x * rsqrt(mean(x ** 2, -1) + eps)`. x may be widened first."""
    chain = [node]
    for target in (aten.mul.Tensor, aten.rsqrt.default, aten.add.Tensor, aten.mean.dim):
        if getattr(chain[-1], "target", None) != target or chain[-1].kwargs:
            return None
        chain.append(chain[-1].args[len(chain) == 1])
    _, _, shifted, mean, square = chain
    x, eps = node.args[0], shifted.args[1]
    if square.target != aten.pow.Tensor_Scalar or square.args != (x, 2):
        return None
    if mean.args[1:] != ([-1], True) or not isinstance(eps, float) or eps < 0:
        return None
    widened = x.target == aten._to_copy.default and x.meta["val"].dtype == torch.float32
    return x.args[0] if widened else x, eps
