"""What PyTorch's GPU libraries offer for a problem, and the answer in float64.

Only the forms in workloads/gpu-*.txt are covered.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Tensors = Mapping[str, Any]
Calls = dict[str, Callable[[], Any]]

_ACTIVATIONS = {
    "relu": torch.relu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "swish": functional.silu,
}


def peers(problem: Any, t: Tensors) -> Calls:
    tf32 = problem.attributes.fpmath != "strict"
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
    if "gate" in t:
        return _libraries(partial(_plain, problem, t))
    if problem.driver == "matmul":
        return _dense(problem, t) if t["src"].dtype == t["wei"].dtype else _mixed(problem, t)
    if problem.driver == "grouped":
        return {"grouped_mm": partial(torch._grouped_mm, t["src"], t["wei"], t["offsets"])}
    if "query" in t:
        backends = {"efficient": SDPBackend.EFFICIENT_ATTENTION}
        if t["query"].dtype != torch.float32:
            backends = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
        return {name: partial(_attention, problem, t, each) for name, each in backends.items()}
    torch.backends.cudnn.benchmark = True
    if "diff_dst" in t:
        return {"pytorch": _gradient(problem, t)}
    t = {name: tensor.to(t["src"].dtype) for name, tensor in t.items()}
    if problem.driver == "conv":
        wei = _filters(t["wei"]).contiguous(memory_format=torch.channels_last)
        operands = t["src"], wei, t.get("bia"), *_window(problem)
        # cuDNN has a wider choice of kernels when it leaves out the bias and the ReLU.
        calls = {"cudnn, sum only": partial(torch.conv2d, *operands[:2], None, *operands[3:])}
        if problem.attributes.post_ops:
            calls["cudnn"] = partial(torch.cudnn_convolution_relu, *operands)
        return calls
    return {"pytorch": partial(_plain, problem, t)}


def exact(problem: Any, t: Tensors) -> Any:
    t = {name: tensor.double() for name, tensor in t.items()}
    if "query" not in t:
        return _gradient(problem, t)() if "diff_dst" in t else _plain(problem, t)
    samples = ({name: x[i : i + 1] for name, x in t.items()} for i in range(len(t["query"])))
    results = [_attention(problem, each, SDPBackend.MATH) for each in samples]
    return [*map(torch.cat, zip(*results, strict=True))] if "diff_dst" in t else torch.cat(results)


def _plain(problem: Any, t: Tensors) -> Any:
    src, affine = t["src"], (t.get("scale"), t.get("shift"))
    match problem.driver:
        case "matmul" if "gate" in t:
            return _ACTIVATIONS[problem.attributes.post_ops[0].activation.alg](src @ t["gate"]) * (
                src @ t["wei"]
            )
        case "matmul":
            x = _dequantized(t, "src") @ _dequantized(t, "wei") + t.get("bia", 0)
        case "conv":
            x = torch.conv2d(src, _filters(t["wei"]), t.get("bia"), *_window(problem))
        case "grouped":
            x = torch.cat([*map(torch.matmul, src.split(problem.sizes), t["wei"])])
        case "reduction":
            x = src.sum([d for d, size in enumerate(problem.dst.shape) if size == 1], keepdim=True)
        case "softmax":
            x = torch.softmax(src, problem.axis)
        case "lnorm" if "M" in problem.flags:
            x = functional.rms_norm(src, src.shape[-1:], affine[0], problem.typical("eps"))
        case "lnorm":
            x = functional.layer_norm(src, src.shape[-1:], *affine, problem.typical("eps"))
        case "gnorm":
            x = functional.group_norm(src, problem.groups, *affine, problem.typical("eps"))
    for op in problem.attributes.post_ops:
        x = _ACTIVATIONS[op.alg](x)
    return x


def _gradient(problem: Any, t: Tensors) -> Callable[[], Any]:
    """Of a convolution or a layer norm. It gives the problem's outputs, in their order."""
    forward, diff = problem.forward, t["diff_dst"]
    if forward.driver == "conv":
        src, wei = (
            t.get(name, diff.new_empty(forward.inputs[name].shape)) for name in ("src", "wei")
        )
        layout = torch.channels_last if diff.stride(1) == 1 else torch.contiguous_format
        src, wei = (x.contiguous(memory_format=layout) for x in (src, _filters(wei)))
        *window, groups = _window(forward)
        wanted = [f"diff_{name}" in problem.outputs for name in ("src", "wei", "bia")]
        arguments = diff, src, wei, wei.shape[:1], *window, False, [0, 0], groups, wanted
        backward = partial(torch.ops.aten.convolution_backward, *arguments)
    else:
        scale, inverse = t["scale"].to(diff.dtype), (t["variance"] + forward.typical("eps")).rsqrt()
        arguments = diff, t["src"], scale.shape, t["mean"], inverse, scale, scale, [True] * 3
        backward = partial(torch.ops.aten.native_layer_norm_backward, *arguments)
    return lambda: [result for result in backward() if result is not None]


def _filters(wei: Any) -> Any:
    """PyTorch has no dimension for groups."""
    return wei.flatten(0, wei.dim() - 4)


def _window(problem: Any) -> tuple[Any, ...]:
    return problem.strides, [left for left, _ in problem.padding], problem.dilations, problem.groups


def _dequantized(t: Tensors, name: str) -> Any:
    def spread(suffix: str, absent: int) -> Any:
        if (x := t.get(name + suffix)) is None:
            return absent
        for dim, size in enumerate(t[name].shape):
            x = x.repeat_interleave(size // x.shape[dim], dim) if x.shape[dim] > 1 else x
        return x

    return (t[name] - spread("_zero_points", 0)) * spread("_scales", 1)


def _attention(problem: Any, t: Tensors, backend: Any) -> Any:
    """For a gradient, the forward pass and then the backward pass."""
    backward, mask = "diff_dst" in t, getattr(problem, "forward", problem).mask
    q, k, v = (t[name].detach().requires_grad_(backward) for name in ("query", "key", "value"))
    with sdpa_kernel(backend):
        dst = functional.scaled_dot_product_attention(
            q, k.mT, v, is_causal=mask == "causal_top_left", enable_gqa=k.shape[1] < q.shape[1]
        )
    return torch.autograd.grad(dst, (q, k, v), t["diff_dst"]) if backward else dst


def _libraries(call: Callable[[], Any], prefix: str = "") -> Calls:
    def through(library: str) -> Any:
        torch.backends.cuda.preferred_blas_library(library)
        return call()

    return {prefix + library: partial(through, library) for library in ("cublaslt", "cublas")}


def _dense(problem: Any, t: Tensors) -> Calls:
    src, wei = t["src"], t["wei"]
    if src.dtype == torch.int8:
        return {"cublaslt": partial(torch._int_mm, src, wei)}
    if "src_scales" in t:
        scales = [t["src_scales"], t["wei_scales"]]  # Those of blocks must be column-major.
        scales = [x.T.contiguous().T if x.numel() > 1 else x.reshape(()) for x in scales]
        return {"cublaslt": partial(torch._scaled_mm, src, wei, *scales, out_dtype=torch.bfloat16)}
    if "bia" in t:
        fused = partial(torch._addmm_activation, t["bia"].flatten(), src, wei, use_gelu=True)
        return {"cublaslt": fused}
    return _libraries(partial(torch.matmul, src, wei))


def _mixed(problem: Any, t: Tensors) -> Calls:
    """The same weights widened to bf16 beforehand, and PyTorch's own kernel for 4 bits."""
    src, floats = t["src"], {name: tensor.float() for name, tensor in t.items()}
    widened = _dequantized(floats, "wei").to(src.dtype).T.contiguous().T
    calls = _libraries(partial(torch.matmul, src, widened), "bf16 ")
    if problem.wei.type.bits == 4:
        codes, scales = t["wei"].T.contiguous(), floats["wei_scales"]
        packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
        affine = torch.stack([scales, (8 - floats["wei_zero_points"]) * scales], -1).to(src.dtype)
        group = src.shape[1] // len(scales)
        calls["pytorch int4"] = partial(torch._weight_int4pack_mm, src, packed, group, affine)
    return calls
