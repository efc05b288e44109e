"""PyTorch, where it has a kernel of its own. It is called from Python, as its users call it."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from peers.side import Buffers, NotOfferedError, Side, compared, values
from tilewright.problems.attributes import EltwiseOp
from tilewright.problems.tensor import TensorSpec

Call = Callable[[], torch.Tensor]

_TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16, "s8": torch.int8}
_ACTIVATIONS = {
    EltwiseOp("relu"): functional.relu,
    EltwiseOp("swish", 1.0): functional.silu,
    EltwiseOp("gelu_erf"): functional.gelu,
    EltwiseOp("tanh"): torch.tanh,
    EltwiseOp("logistic"): torch.sigmoid,
}
_FEW_ROWS = 16  # Beyond this PyTorch's float matmul is a vendor library's.


def side(problem: Any, sets: Sequence[Buffers]) -> Side:
    chain = problem.attributes.post_ops
    result_type = problem.outputs[compared(problem)].type
    if not all(op in _ACTIVATIONS for op in chain) or result_type not in _TYPES:
        raise NotOfferedError("these post-ops or types are not wired to PyTorch")
    if problem.driver == "matmul":
        kernel, calls = _matmul(problem, sets)
    elif problem.attributes.scales or problem.attributes.zero_points:
        raise NotOfferedError("quantization is not wired to PyTorch")
    else:
        specs = {**problem.inputs, **problem.outputs}
        tensors = ({n: _tensor(specs[n], data) for n, data in each.items()} for each in sets)
        kernel, calls = problem.driver, [_call(problem, each) for each in tensors]
    turns, activations, latest = itertools.cycle(calls), [_ACTIVATIONS[op] for op in chain], []

    @torch.inference_mode(not problem.driver.startswith("backward"))
    def timer(count: int) -> float:
        start = time.perf_counter()
        for call in itertools.islice(turns, count):
            result = call()
            for activation in activations:
                result = activation(result)
        seconds = time.perf_counter() - start
        latest[:] = [result]
        return seconds

    return Side("PyTorch", kernel, timer, lambda: latest[0].float().numpy())


def _tensor(spec: TensorSpec, data: Any) -> torch.Tensor:
    if spec.type not in _TYPES or spec.layout.blocks:
        raise NotOfferedError("this type or layout is not wired to PyTorch")
    return (
        torch.from_numpy(data).view(_TYPES[spec.type]).as_strided(spec.shape, spec.layout.strides)
    )


def _matmul(p: Any, sets: Sequence[Buffers]) -> tuple[str, list[Call]]:
    names, type = p.inputs.keys() - {"src", "wei"}, _TYPES.get(p.src.type)
    if len(p.src.shape) != 2 or p.src.type.is_integer or p.src.type != p.dst.type:
        raise NotOfferedError("PyTorch leaves this matmul to a vendor library")

    def read(name: str) -> torch.Tensor:
        return torch.from_numpy(values(p.inputs[name], sets[0][name]))

    def calls(function: Any, weights: torch.Tensor, *rest: Any) -> list[Call]:
        copies = [(_tensor(p.src, each["src"]), weights.clone()) for each in sets]
        return [lambda pair=pair: function(*pair, *rest) for pair in copies]

    (rows, depth), columns = p.src.shape, p.dst.shape[1]
    scales = p.inputs["wei_scales"].shape if "wei_scales" in names else None
    if not names and p.wei.type == p.src.type and rows <= _FEW_ROWS:
        return "linear", calls(functional.linear, read("wei").T.to(type).contiguous())
    if names == {"wei_scales"} and p.wei.type == "s8" and scales == (1, columns):
        weights, factors = read("wei").T.to(torch.int8).contiguous(), read("wei_scales")[0].to(type)
        return "int8pack_mm", calls(torch._weight_int8pack_mm, weights, factors)
    if scales and p.wei.type in ("s4", "u4") and names <= {"wei_scales", "wei_zero_points"}:
        # PyTorch computes (q - 8) * scale + offset, for q from 0 to 15.
        shift, factors = 8 if p.wei.type == "s4" else 0, read("wei_scales")
        zero = read("wei_zero_points") if "wei_zero_points" in names else 0
        pairs = torch.stack([factors, (8 - shift - zero) * factors], -1).to(type)
        unsigned = (read("wei") + shift).to(torch.int32).T.contiguous()
        weights = torch._convert_weight_to_int4pack_for_cpu(unsigned, 1)
        multiply = torch._weight_int4pack_mm_for_cpu
        return "int4pack_mm", calls(multiply, weights, depth // scales[0], pairs)
    raise NotOfferedError("PyTorch leaves this matmul to a vendor library")


def _call(p: Any, t: dict[str, torch.Tensor]) -> Call:
    if p.driver == "backward.sdpa":
        return _attention_backward(p.forward, t)
    if "dst" not in t or not hasattr(p, "src"):
        raise NotOfferedError(f"{p.driver} is not wired to PyTorch")
    src, dst = t.get("src"), t["dst"]
    if p.driver == "reorder":
        return lambda: dst.copy_(src)
    if p.src.type != p.dst.type or p.src.type.is_integer:
        raise NotOfferedError("mixed and integer types are not wired to PyTorch")
    match p.driver, getattr(p, "alg", None):
        case "sdpa", _:
            return _attention(p, t)
        case "lnorm" | "gnorm" | "bnorm", _:
            return _normalization(p, t)
        case "softmax", "softmax":
            return lambda: torch.softmax(src, p.axis, out=dst)
        case "softmax", "logsoftmax":
            return lambda: torch.log_softmax(src, p.axis, out=dst)
        case "eltwise", _ if EltwiseOp(p.alg, p.alpha, p.beta) in _ACTIVATIONS:
            activation = _ACTIVATIONS[EltwiseOp(p.alg, p.alpha, p.beta)]
            return lambda: activation(src)
        case "binary", "add" | "sub" | "mul" | "div":
            operation = getattr(torch, p.alg)
            return lambda: operation(t["src0"], t["src1"], out=dst)
        case "reduction", "sum" | "mean" if p.axes:
            operation, axes = getattr(torch, p.alg), p.axes
            return lambda: operation(src, axes, keepdim=True, out=dst)
        case "pool", "max" if len(p.kernel) == 2:
            window = p.kernel, p.strides, [left for left, _ in p.padding], p.dilations
            return lambda: functional.max_pool2d(src, *window)
        case "resampling", _:
            linear = ("linear", "bilinear", "trilinear")[src.ndim - 3]
            mode = linear if p.alg == "linear" else "nearest-exact"
            return lambda: functional.interpolate(src, p.dst.shape[2:], mode=mode)
    raise NotOfferedError(f"this {p.driver} is not wired to PyTorch")


def _attention(p: Any, t: dict[str, torch.Tensor]) -> Call:
    if p.mask == "causal_bottom_right" and p.src.shape[2] != p.keys.shape[3]:
        raise NotOfferedError("PyTorch's CPU kernel aligns a causal mask to the top left")
    arguments = t["query"], t["key"].transpose(2, 3), t["value"], t.get("mask")
    options = {"is_causal": p.mask.startswith("causal"), "enable_gqa": True}
    return lambda: functional.scaled_dot_product_attention(*arguments, **options)


def _attention_backward(p: Any, t: dict[str, torch.Tensor]) -> Call:
    """Its forward pass is not timed, and keeps the result and each row's statistics for it."""
    leaves = [t[name].requires_grad_() for name in ("query", "key", "value")]
    result = _attention(p, t)()
    return lambda: torch.autograd.grad(result, leaves, t["diff_dst"], retain_graph=True)[0]


def _normalization(p: Any, t: dict[str, torch.Tensor]) -> Call:
    src, scale, shift = t["src"], t.get("scale"), t.get("shift")
    eps = p.typical("eps")
    if p.driver == "bnorm" and "G" in p.flags and "A" not in p.flags:
        finish = functional.relu_ if "R" in p.flags else lambda result: result
        arguments = src, t["mean"], t["variance"], scale, shift
        return lambda: finish(functional.batch_norm(*arguments, eps=eps))
    if p.driver == "bnorm" or "G" in p.flags or {"M", "H"} <= set(p.flags):
        raise NotOfferedError(f"--flags={p.flags} is not wired to PyTorch")
    if p.driver == "gnorm":
        return lambda: functional.group_norm(src, p.groups, scale, shift, eps)
    if "M" in p.flags:
        weight = None if scale is None else scale.to(src.dtype)
        return lambda: functional.rms_norm(src, src.shape[-1:], weight, eps)
    return lambda: functional.layer_norm(src, src.shape[-1:], scale, shift, eps)
