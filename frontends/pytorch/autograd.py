"""Matmul, convolution and attention for training: `torch.autograd` functions over our kernels.

A tensor is read where it lies if its elements are dense in any order, and is copied otherwise.
"""

import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from math import inf, prod
from typing import Any, TypeAlias

import torch
from torch.autograd.function import FunctionCtx, once_differentiable

from tilewright import constructors
from tilewright.compiler import compile
from tilewright.deploy.database.records import FilePath
from tilewright.problems import masks, tags
from tilewright.problems.drivers.sdpa import MASK_BUFFERS
from tilewright.problems.errors import InputError
from tilewright.problems.tensor import Shape
from tilewright.problems.typed import Sizes, type_from
from tilewright.problems.values import dims_text

Tensor: TypeAlias = torch.Tensor
_Function: Any = torch.autograd.Function
_BESIDE = ("mask", "dropout_seed")


def matmul(a: Tensor, b: Tensor, *, db: FilePath | None = None) -> Tensor:
    """`a @ b`, for tensors of two dimensions or more."""
    if min(a.ndim, b.ndim) < 2:
        raise InputError(f"matmul needs matrices, not {list(a.shape)} and {list(b.shape)}")
    if b.ndim == 2 < a.ndim:
        return matmul(a.flatten(0, -2), b, db=db).unflatten(0, a.shape[:-1])
    rank = max(a.ndim, b.ndim)
    return _Matmul.apply(*(t[(None,) * (rank - t.ndim)] for t in (a, b)), db)


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    db: FilePath | None = None,
) -> Tensor:
    """As `torch.nn.functional.conv1d`, `conv2d` or `conv3d`. The result is channels-last."""
    problem = constructors.conv(
        input.shape, weight.shape, stride=stride, padding=padding, dilation=dilation, groups=groups
    )
    weight = weight.unflatten(0, (groups, -1)) if groups > 1 else weight
    return _Conv.apply(input, weight, bias, problem.text.split()[-1], db)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    db: FilePath | None = None,
) -> Tensor:
    """As `scaled_dot_product_attention`, on [batch, heads, length, size]. Heads may be grouped.

    The mask takes no gradient. Dropout's seed is drawn from PyTorch's generator for the device.
    """
    constructors.attention(query.shape, key.shape, value.shape, scale=scale)  # It checks them.
    options, more = f"--mask={'causal_top_left' if is_causal else 'none'}", {}
    if attn_mask is not None:
        if is_causal or attn_mask.requires_grad:
            raise InputError("attn_mask takes no gradient, and does not go with is_causal")
        kind, more["mask"] = _additive(attn_mask, (*query.shape[:3], key.shape[2]), query.dtype)
        options = f"--mask={kind} --mdt={type_from(more['mask'].dtype)}"
    if dropout_p:
        options += f" --attr-dropout={float(dropout_p)}:runtime"
        more["dropout_seed"] = torch.randint(2**63 - 1, (1,), device=query.device)
    options += f" --sm-scale={'' if scale is None else float(scale)}"
    return _Attention.apply(query, key.mT, value, options, db, *map(more.get, _BESIDE))


def _additive(mask: Tensor, scores: Shape, type: torch.dtype) -> tuple[str, Tensor]:
    """The smallest kind of buffer that holds a mask, and that buffer."""
    sizes = (1,) * (len(scores) - mask.ndim) + tuple(mask.shape)
    shapes = {kind: masks.apply(varies, scores) for kind, varies in MASK_BUFFERS.items()}
    for kind, shape in sorted(shapes.items(), key=lambda each: prod(each[1])):
        if len(sizes) == len(shape) and all(n in (1, m) for n, m in zip(sizes, shape, strict=True)):
            if mask.dtype == torch.bool:
                mask = torch.zeros_like(mask, dtype=type).masked_fill(~mask, -inf)
            return kind, mask.expand(shape).contiguous()
    raise InputError(f"attn_mask {list(mask.shape)} does not broadcast to {list(scores)}")


class _Matmul(_Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: FunctionCtx, a: Tensor, b: Tensor, db: FilePath | None) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.db = db
        return _product(a, b, db)

    @staticmethod
    def backward(ctx: FunctionCtx, diff: Tensor) -> tuple[Tensor, ...]:
        (a, b), (wants_a, wants_b, _) = ctx.saved_tensors, ctx.needs_input_grad
        diff_a = _Matmul.apply(diff, b.mT, ctx.db).sum_to_size(a.shape) if wants_a else None
        diff_b = _Matmul.apply(a.mT, diff, ctx.db).sum_to_size(b.shape) if wants_b else None
        return diff_a, diff_b, None


def _product(a: Tensor, b: Tensor, db: FilePath | None) -> Tensor:
    layouts = f"--stag={_tag(a)} --wtag={_tag(b)} --weights=variable"
    text = f"matmul --dt={type_from(a.dtype)} {layouts} {dims_text(a.shape, b.shape)}"
    return _run(text, db, src=a, wei=b)


class _Conv(_Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: FunctionCtx,
        src: Tensor,
        wei: Tensor,
        bias: Tensor,
        descriptor: str,
        db: FilePath | None,
    ) -> Tensor:
        src = _channels_last(src)
        ctx.save_for_backward(src, wei)
        ctx.text = f"--dt={type_from(src.dtype)} --wtag={_tag(wei)} --weights=variable {descriptor}"
        ctx.db, biases = db, {} if bias is None else {"bia": bias}
        option = f"--bia-dt={type_from(bias.dtype)}" if biases else ""
        return _run(f"conv --dir=FWD_I {option} {ctx.text}", db, src=src, wei=wei, **biases)

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: FunctionCtx, diff: Tensor) -> tuple[Tensor, ...]:
        (src, wei), diff = ctx.saved_tensors, _channels_last(diff)
        gradients: Sequence[Callable[[], Tensor]] = (
            lambda: _run(f"conv --dir=BWD_D {ctx.text}", ctx.db, diff_dst=diff, wei=wei),
            lambda: _run(f"conv --dir=BWD_W {ctx.text}", ctx.db, diff_dst=diff, src=src),
            lambda: diff.sum((0, *range(2, diff.ndim))),
        )
        wanted = zip(gradients, ctx.needs_input_grad, strict=False)
        return *(gradient() if needed else None for gradient, needed in wanted), None, None


class _Attention(_Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: FunctionCtx,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: str,
        db: FilePath | None,
        *more: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, *more)
        layouts = f"--qtag={_tag(q)} --ktag={_tag(k)} --vtag={_tag(v)}"
        shapes = dims_text(q.shape, k.shape, v.shape)
        ctx.text, ctx.db = f"--dt={type_from(q.dtype)} {layouts} {options} {shapes}", db
        return _run(f"sdpa {ctx.text}", db, **_named(q, k, v, *more))

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: FunctionCtx, diff: Tensor) -> tuple[Tensor, ...]:
        text, saved = f"sdpa --dir=BWD_D {ctx.text}", _named(*ctx.saved_tensors)
        return *_run(text, ctx.db, diff_dst=diff.contiguous(), **saved), None, None, None, None


def _named(*tensors: Tensor | None) -> dict[str, Tensor]:
    named = zip(("query", "key", "value", *_BESIDE), tensors, strict=True)
    return {name: tensor for name, tensor in named if tensor is not None}


def _channels_last(image: Tensor) -> Tensor:
    return image.movedim(1, -1).contiguous().movedim(-1, 1)


def _tag(tensor: Tensor) -> str:
    order: Sequence[int] = sorted(range(tensor.ndim), key=lambda dim: -tensor.stride(dim))
    return tags.write(order)


def _run(text: str, db: FilePath | None, **tensors: Tensor) -> Any:
    device = next(iter(tensors.values())).device.type
    target, threads = ("cuda", None) if device == "cuda" else ("host", torch.get_num_threads())
    kernel = _kernel(text, None if db is None else os.fspath(db), target, threads)
    return kernel(**{name: tensor.detach() for name, tensor in tensors.items()})


_kernel = lru_cache(maxsize=1024)(compile)
