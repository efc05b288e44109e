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
    if problem.driver == "matmul":
        return _dense(problem, t) if t["src"].dtype == t["wei"].dtype else _mixed(problem, t)
    if problem.driver == "sdpa":
        backends = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
        return {name: partial(_attention, problem, t, each) for name, each in backends.items()}
    t = {name: tensor.to(t["src"].dtype) for name, tensor in t.items()}
    if problem.driver == "conv":
        torch.backends.cudnn.benchmark = True
        t["wei"] = t["wei"].contiguous(memory_format=torch.channels_last)
        operands = t["src"], t["wei"], t.get("bia"), *_window(problem)
        return {  # cuDNN has a wider choice of kernels when it leaves out the bias and the ReLU.
            "cudnn": partial(torch.cudnn_convolution_relu, *operands),
            "cudnn, sum only": partial(torch.conv2d, *operands[:2], None, *operands[3:]),
        }
    return {"pytorch": partial(_plain, problem, t)}


def exact(problem: Any, t: Tensors) -> Any:
    t = {name: tensor.double() for name, tensor in t.items()}
    if problem.driver != "sdpa":
        return _plain(problem, t)
    samples = ({name: x[i : i + 1] for name, x in t.items()} for i in range(len(t["query"])))
    return torch.cat([_attention(problem, each, SDPBackend.MATH) for each in samples])


def _plain(problem: Any, t: Tensors) -> Any:
    src, affine = t["src"], (t.get("scale"), t.get("shift"))
    match problem.driver:
        case "matmul":
            x = _dequantized(t, "src") @ _dequantized(t, "wei") + t.get("bia", 0)
        case "conv":
            x = torch.conv2d(src, t["wei"], t.get("bia"), *_window(problem))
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


def _window(problem: Any) -> tuple[Any, ...]:
    return problem.strides, [left for left, _ in problem.padding], problem.dilations, problem.groups


def _dequantized(t: Tensors, name: str) -> Any:
    def spread(suffix: str, absent: int) -> Any:
        x = t.get(name + suffix)
        return absent if x is None else x.repeat_interleave(len(t[name]) // len(x), 0)

    return (t[name] - spread("_zero_points", 0)) * spread("_scales", 1)


def _attention(problem: Any, t: Tensors, backend: Any) -> Any:
    causal, grouped = problem.mask == "causal_top_left", t["key"].shape[1] < t["query"].shape[1]
    with sdpa_kernel(backend):
        return functional.scaled_dot_product_attention(
            t["query"], t["key"].mT, t["value"], is_causal=causal, enable_gqa=grouped
        )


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
        scales = t["src_scales"].reshape(()), t["wei_scales"].reshape(())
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
