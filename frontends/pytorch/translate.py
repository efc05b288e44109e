"""ATen operations as those of a graph. A rule takes the graph, then the operation's arguments."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

from tilewright.frontends.graph.builder import Graph
from tilewright.frontends.graph.tensor import Tensor, stored_as
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.sizes import ranges_in
from tilewright.problems.typed import type_from

aten = torch.ops.aten
Node: TypeAlias = torch.fx.Node
Rule = Callable[..., "Tensor | Padded"]
_R = TypeVar("_R", bound=Rule)

_LARGEST = torch.finfo(torch.float32).max
_MOST_SHARING = 32

LAYERS: dict[object, Rule] = {}
"""What is worth a call of ours."""
POINTWISE: dict[object, Rule] = {}
"""What is worth taking only beside a layer."""
FREE: dict[object, Rule] = {}
"""What costs nothing within a graph, and is repeated in each that needs it."""

ATTENTIONS = (
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
)


class Padded(NamedTuple):
    """An image with zeros around it, which only a convolution reads."""

    image: Tensor
    sides: list[tuple[int, int]]


def translated(graph: Graph, node: Node, value: Callable[[Node], object]) -> Any:
    """A node's result, given the `value` of each node that it reads. Of several, only the first."""
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), value)
    if _spreads_mask(node):
        return args[0]
    if isinstance(node.target, torch._ops.OpOverload):
        args, kwargs = _by_schema(node.target, args, kwargs)
    if node.target in POINTWISE:
        _require(not ranges_in(args), "arithmetic with a run-time size")
    rule = LAYERS.get(node.target) or POINTWISE.get(node.target) or FREE[node.target]
    result, traced = rule(graph, *args, **kwargs), node.meta["val"]
    traced = traced[0] if isinstance(traced, tuple | list) else traced
    return stored_as(result, type_from(traced.dtype)) if isinstance(result, Tensor) else result


def mask_of(node: Node) -> Node | None:
    """The node that makes an attention's mask, if there is one."""
    if node.target not in ATTENTIONS:
        return None
    mask = node.kwargs.get("attn_mask", (*node.args, None)[3])
    return mask if isinstance(mask, torch.fx.Node) else None


def _spreads_mask(node: Node) -> bool:
    """Whether it only repeats a mask for every head, which our attention does by itself."""
    if node.target != aten.expand.default or any(mask_of(user) is not node for user in node.users):
        return False
    before, after = (list(map(str, each.meta["val"].shape)) for each in (node.args[0], node))
    return before[1:] == ["1", *after[2:]]


def _by_schema(
    target: torch._ops.OpOverload, args: Sequence[object], kwargs: dict[str, object]
) -> tuple[list[object], dict[str, object]]:
    """With defaults, and by position where the schema allows. Attention's go by name."""
    schema = target._schema.arguments
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    named = {each.name: given.get(each.name, each.default_value) for each in schema}
    for number in named.values():
        if isinstance(number, int | float) and math.isfinite(number) and number:
            _require(2**-126 <= abs(number) <= _LARGEST, f"the number {number}, outside f32,")
    placed = [] if target in ATTENTIONS else [each.name for each in schema if not each.kwarg_only]
    return [named.pop(name) for name in placed], named


def _rule(kind: dict[object, Rule], *targets: object) -> Callable[[_R], _R]:
    def register(rule: _R) -> _R:
        kind.update(dict.fromkeys(targets, rule))
        return rule

    return register


def _require(condition: object, what: str) -> None:
    if not condition:
        raise UnsupportedError(f"{what} is not supported")


def _each(sizes: Sequence[int], image: Tensor) -> list[int]:
    """ATen lets one size stand for every axis."""
    return list(sizes) * ((len(image.shape) - 2) // len(sizes))


# ---- Layers ----

LAYERS[aten.mm.default] = LAYERS[aten.bmm.default] = Graph.matmul


@_rule(LAYERS, aten.addmm.default, aten.baddbmm.default)
def _addmm(g: Graph, bias: Tensor, x: Tensor, w: Tensor, beta: float, alpha: float) -> Tensor:
    _require(alpha, "an alpha of 0")  # PyTorch then need not read x and w.
    product = g.matmul(x, w)
    product = _scaled(g, product if beta == 1 else stored_as(product, DType.F32), alpha)
    return _add(g, product, bias, beta) if beta else product


@_rule(LAYERS, aten.convolution.default)
def _convolution(
    g: Graph, x: Tensor | Padded, w: Tensor, bias: Tensor | None, *rest: Any
) -> Tensor:
    stride, padding, dilation, transposed, _, groups = rest
    _require(not transposed, "a transposed convolution")
    image, sides = x if isinstance(x, Padded) else (x, [(0, 0)] * (len(x.shape) - 2))
    pairs = [(a + p, b + p) for (a, b), p in zip(sides, _each(padding, image), strict=True)]
    steps, gaps = _each(stride, image), _each(dilation, image)
    return g.conv(image, w, bias, stride=steps, padding=pairs, dilation=gaps, groups=groups)


@_rule(LAYERS, *ATTENTIONS)
def _attention(g: Graph, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    _require(not options.get("dropout_p"), "attention with dropout")
    mask = options.get("attn_mask") or options.get("attn_bias")
    how = {name: options[name] for name in ("is_causal", "scale")}
    return g.attention(query, key, value, mask, bottom_right="bottom_right" in options, **how)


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
    _require(len(x.shape) == 4, "pooling without a batch")
    sizes, steps = _each(kernel, x), _each(stride or kernel, x)
    return g.pool(alg, x, sizes, stride=steps, padding=_each(padding, x), **more)


@_rule(LAYERS, aten.max_pool2d_with_indices.default)
def _max_pool(g: Graph, x: Tensor, kernel: Sequence[int], *given: Any) -> Tensor:
    stride, padding, dilation, ceil_mode = given
    _require(not ceil_mode, "ceil_mode")
    # Where a window may miss the image, ours gives the least finite value in place of -inf.
    _require(max(dilation) == 1 or not any(padding), "pooling with both dilation and padding")
    return _pool("max", g, x, kernel, stride, padding, dilation=_each(dilation, x))


@_rule(LAYERS, aten.avg_pool2d.default)
def _average_pool(g: Graph, x: Tensor, kernel: Sequence[int], *given: Any) -> Tensor:
    stride, padding, ceil_mode, counts_padding, divisor = given
    _require(not ceil_mode and divisor is None, "ceil_mode or divisor_override")
    return _pool("avg_p" if counts_padding else "avg_np", g, x, kernel, stride, padding)


def _reduce(
    alg: str,
    g: Graph,
    x: Tensor,
    dims: Sequence[int] | None,
    keepdim: bool,
    dtype: torch.dtype | None,
) -> Tensor:
    axes = {dim % len(x.shape) for dim in dims or range(len(x.shape))}
    result = g.reduce(alg, g.cast(x, dtype or x.type), list(axes))
    kept = [size for d, size in enumerate(x.shape) if d not in axes]
    return result if keepdim else g.reshape(result, kept)


LAYERS[aten.mean.dim] = partial(_reduce, "mean")
LAYERS[aten.sum.dim_IntList] = partial(_reduce, "sum")
LAYERS[aten._softmax.default] = lambda g, x, dim, _: g.softmax(x, dim)
LAYERS[aten._log_softmax.default] = lambda g, x, dim, _: g.softmax(x, dim, log=True)


@_rule(LAYERS, aten.native_layer_norm.default)
def _layer_norm(
    g: Graph,
    x: Tensor,
    shape: Sequence[int],
    scale: Tensor | None,
    shift: Tensor | None,
    eps: float,
) -> Tensor:
    _require(len(shape) == 1, "a norm over several dimensions")
    return g.reshape(g.layer_norm(as_rows(g, x), scale, shift, eps=eps), x.shape)


def as_rows(g: Graph, x: Tensor) -> Tensor:
    """A matrix if it has run-time sizes, so that one kernel serves whichever of them vary."""
    return g.reshape(x, (-1, x.shape[-1])) if ranges_in(x.shape) else x


# ---- Pointwise ----


@_rule(POINTWISE, aten._native_batch_norm_legit_no_training.default)
def _batch_norm(
    g: Graph, x: Tensor, scale: Tensor | None, shift: Tensor | None, *rest: Any
) -> Tensor:
    mean, variance, _, eps = rest
    return g.batch_norm(x, mean, variance, scale, shift, eps=eps)


@_rule(POINTWISE, aten.cudnn_batch_norm.default)
def _cudnn_batch_norm(g: Graph, *arguments: Any) -> Tensor:
    _require(not arguments[5], "a batch norm in training")
    return _batch_norm(g, *arguments[:5], *arguments[6:])


def _scaled(g: Graph, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else g.eltwise("linear", x, factor)


@_rule(POINTWISE, aten.add.Tensor, aten.add.Scalar)
def _add(g: Graph, x: Tensor, y: Tensor | float, alpha: float) -> Tensor:
    if not isinstance(y, Tensor):
        _require(alpha == 1 or abs(alpha * y) <= _LARGEST, "a product beyond f32")
        return g.eltwise("linear", x, 1, alpha * y)
    if alpha in (1, -1):
        return g.binary("add" if alpha == 1 else "sub", x, y)
    return g.binary("add", x, _scaled(g, stored_as(y, DType.F32), alpha))


@_rule(POINTWISE, aten.sub.Tensor, aten.sub.Scalar)
def _sub(g: Graph, x: Tensor, y: Tensor | float, alpha: float) -> Tensor:
    return _add(g, x, y, -alpha)


@_rule(POINTWISE, aten.mul.Tensor, aten.mul.Scalar)
def _mul(g: Graph, x: Tensor, y: Tensor | float) -> Tensor:
    return g.binary("mul", x, y) if isinstance(y, Tensor) else _scaled(g, x, y)


@_rule(POINTWISE, aten.div.Tensor, aten.div.Scalar)
def _div(g: Graph, x: Tensor, y: Tensor | float) -> Tensor:
    if isinstance(y, Tensor):
        return g.binary("div", x, y)
    has_exact_inverse = abs(math.frexp(y)[0]) == 0.5
    return _scaled(g, x, 1 / y) if has_exact_inverse else g.eltwise("divide", x, y)


@_rule(POINTWISE, aten.rsqrt.default)
def _rsqrt(g: Graph, x: Tensor) -> Tensor:
    return g.eltwise("pow", g.eltwise("sqrt", x), 1, -1)


@_rule(POINTWISE, aten.pow.Tensor_Scalar)
def _pow(g: Graph, x: Tensor, exponent: float) -> Tensor:
    _require(abs(exponent) <= 16, "so high a power")  # Our error grows with the exponent.
    return _rsqrt(g, x) if exponent == -0.5 else g.eltwise("pow", x, 1, exponent)


@_rule(POINTWISE, aten.leaky_relu.default)
def _leaky_relu(g: Graph, x: Tensor, slope: float) -> Tensor:
    _require(slope, "a slope of 0")  # It makes NaN of -inf, and relu does not.
    return g.eltwise("relu", x, slope)


@_rule(POINTWISE, aten._to_copy.default)
def _to(g: Graph, x: Tensor, dtype: torch.dtype | None, **_: object) -> Tensor:
    _require(dtype is not None and type_from(dtype) != x.type, "a copy of the same type")
    return g.cast(x, dtype)


@_rule(POINTWISE, aten.cat.default)
def _cat(g: Graph, tensors: Sequence[Tensor | None], dim: int) -> Tensor:
    """An empty tensor comes as None."""
    return g.concat([tensor for tensor in tensors if tensor], dim)


def _eltwise(alg: str, alpha: float = 0, beta: float = 0) -> Rule:
    return lambda g, x: g.eltwise(alg, x, alpha, beta)


POINTWISE |= {
    aten.abs.default: _eltwise("abs"),
    aten.exp.default: _eltwise("exp"),
    aten.hardsigmoid.default: _eltwise("hardsigmoid", 1 / 6, 0.5),
    aten.hardswish.default: _eltwise("hardswish", 1 / 6, 0.5),
    aten.log.default: _eltwise("log"),
    aten.mish.default: _eltwise("mish"),
    aten.neg.default: _eltwise("linear", -1),
    aten.relu.default: _eltwise("relu"),
    aten.sigmoid.default: _eltwise("logistic"),
    aten.silu.default: _eltwise("swish", 1),
    aten.sqrt.default: _eltwise("sqrt"),
    aten.tanh.default: _eltwise("tanh"),
    aten.gelu.default: lambda g, x, approximate: g.eltwise(
        "gelu_tanh" if approximate == "tanh" else "gelu_erf", x
    ),
    aten.hardtanh.default: lambda g, x, low, high: g.eltwise("clip", x, low, high),
    aten.maximum.default: lambda g, x, y: g.binary("max", x, y),
    aten.minimum.default: lambda g, x, y: g.binary("min", x, y),
}

# ---- Free ----

FREE[aten.view.default] = FREE[aten._unsafe_view.default] = Graph.reshape
FREE[aten.permute.default] = Graph.permute
FREE |= dict.fromkeys((aten.clone.default, aten.detach.default), lambda g, x, **_: x)


@_rule(FREE, operator.getitem)
def _first(g: Graph, first: Tensor, position: int) -> Tensor:
    _require(position == 0, "a result beyond the first")
    return first


@_rule(FREE, aten.transpose.int, aten.t.default)
def _transpose(g: Graph, x: Tensor, a: int = 0, b: int = -1) -> Tensor:
    order = list(range(len(x.shape)))
    order[a], order[b] = order[b], order[a]
    return g.permute(x, order)


@_rule(FREE, aten.unsqueeze.default)
def _unsqueeze(g: Graph, x: Tensor, dim: int) -> Tensor:
    axis = dim % (len(x.shape) + 1)
    return g.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@_rule(FREE, aten.squeeze.dim)
def _squeeze(g: Graph, x: Tensor, dim: int) -> Tensor:
    axis = dim % len(x.shape)
    return g.reshape(x, [size for d, size in enumerate(x.shape) if d != axis or size != 1])


@_rule(FREE, aten.slice.Tensor)
def _slice(g: Graph, x: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    _require(step == 1, "a slice with a step")
    return g.slice(x, dim, start, end)


@_rule(FREE, aten.select.int)
def _select(g: Graph, x: Tensor, dim: int, position: int) -> Tensor:
    return _squeeze(g, g.slice(x, dim, position, position + 1 or None), dim)


@_rule(FREE, aten.expand.default)
def _expand(g: Graph, x: Tensor, shape: Sequence[int], **_: object) -> Tensor:
    _require(len(shape) == len(x.shape), "an expansion that adds dimensions")
    grown = [d for d, size in enumerate(shape) if size not in (-1, x.shape[d])]
    if grown == [2] and len(shape) == 5 and shape[2] <= _MOST_SHARING:
        return g.concat([x] * shape[2], 2)  # Shared heads of keys, which attention reads in place.
    _require(not grown, "an expansion that repeats elements")
    return x


@_rule(FREE, aten.constant_pad_nd.default)
def _pad(g: Graph, x: Tensor, widths: Sequence[int], value: float) -> Padded:
    spatial = 2 * (len(x.shape) - 2)
    _require(value == 0 <= min(widths) and len(widths) <= spatial, "this padding")
    last_first = [*widths, *[0] * (spatial - len(widths))]
    return Padded(x, list(zip(last_first[-2::-2], last_first[::-2], strict=True)))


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
