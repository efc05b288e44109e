"""The rules for ONNX's quantized operators, and for ONNX Runtime's. No weight becomes a float."""

from functools import partial

import numpy as np

from tilewright.frontends.graph.builder import Graph
from tilewright.frontends.graph.quantized import as_int8_groups, dynamically_quantized, integers
from tilewright.frontends.graph.tensor import Tensor, axis_of, made, ranked, reshaped, stored_type
from tilewright.frontends.model.assembly import Array
from tilewright.frontends.onnx.files import dtype_of
from tilewright.frontends.onnx.fused import attention_in_heads, biased
from tilewright.frontends.onnx.layers import product, window_of
from tilewright.frontends.onnx.nodes import RULES, Node, Value, require, rule
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError

_INT8_ACCURACY = 4


def _parameter(n: Node, position: int, x: Tensor, axis: int) -> Tensor:
    """Scales or zero points: one, one for each index along the axis, or one for each block."""
    given = n.inputs[position]
    is_one = isinstance(given, np.ndarray) and given.size == 1
    t = n.as_weight(np.asarray(given).ravel()) if is_one else n[position]
    if len(t.shape) != 1 or t.shape == (1,):
        return t
    after = len(x.shape) - 1 - axis_of(x, axis) if len(x.shape) > 1 else 0
    return reshaped(t, t.shape + (1,) * after)


def _zeros(n: Node, position: int, x: Tensor, axis: int) -> Tensor | None:
    """None if all are 0, which saves the kernel its sums of the other operand."""
    given = n.inputs[position] if n.has(position) else np.zeros(1)
    if isinstance(given, np.ndarray) and not given.astype(np.int64).any():
        return None
    return _parameter(n, position, x, axis)


def _real(g: Graph, n: Node, values: int, scales: int, zeros: int, axis: int) -> Tensor:
    """The real values of the inputs at those positions."""
    factors = _parameter(n, scales, x := ranked(n[values], 1), axis)
    return g.dequantize(x, factors, _zeros(n, zeros, x, axis), factors.type)


def _stored(g: Graph, n: Node, x: Tensor, scales: int, axis: int = 1) -> Tensor:
    """x quantized by the input at that position and the next, whose type it takes."""
    zeros = n.inputs[scales + 1] if n.has(scales + 1) else None
    given = dtype_of(n.get("output_dtype", 0) or 2) if zeros is None else zeros
    type = given.type if isinstance(given, Tensor) else stored_type(getattr(given, "dtype", given))
    require(type in (DType.S8, DType.U8) and not n.get("block_size", 0), "this type or blocking")
    return g.quantize(x, type, _parameter(n, scales, x, axis), _zeros(n, scales + 1, x, axis))


@rule("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize(g: Graph, n: Node) -> Tensor:
    return reshaped(_stored(g, n, ranked(n[0], 1), 1, n.get("axis", 1)), n[0].shape)


@rule("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize(g: Graph, n: Node) -> Tensor:
    if block := n.get("block_size", 0):
        length = n[0].shape[n.get("axis", 1)]
        require(length <= block or length % block == 0, "a last block that is shorter")
    x = reshaped(_real(g, n, 0, 1, 2, n.get("axis", 1)), n[0].shape)
    return g.cast(x, dtype_of(code)) if (code := n.get("output_dtype", 0)) else x


@rule("DynamicQuantizeLinear")
def _dynamic(g: Graph, n: Node) -> list[Tensor]:
    values, *others = dynamically_quantized(n[0], range(len(n[0].shape)), "onnx").values()
    return [values, *(reshaped(each, ()) for each in others)]


def _convolved(g: Graph, n: Node, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    stride, padding, gaps = window_of(n, w.shape[2:])
    return g.conv(
        x, w, bias, stride=stride, padding=padding, dilation=gaps, groups=n.get("group", 1)
    )


def _integer_layer(is_convolution: bool, g: Graph, n: Node) -> Tensor:
    axes = (1, 0) if is_convolution else (-2, -1)
    x, w = (integers(n[i], _zeros(n, i + 2, n[i], axis)) for i, axis in enumerate(axes))
    require(min(len(x.shape), len(w.shape)) > 1, "a vector")
    y = _convolved(g, n, x, w) if is_convolution else g.matmul(x, w)
    return made(y.op, y.shape, DType.S32, y.sources, **y.options)


RULES["MatMulInteger"] = partial(_integer_layer, False)
RULES["ConvInteger"] = partial(_integer_layer, True)


@rule("QLinearMatMul")
def _static_product(g: Graph, n: Node) -> Tensor:
    return _stored(g, n, product(g, _real(g, n, 0, 1, 2, -2), _real(g, n, 3, 4, 5, -1)), 6, -2)


@rule("QLinearConv")
def _static_convolution(g: Graph, n: Node) -> Tensor:
    x, w = _real(g, n, 0, 1, 2, 1), _real(g, n, 3, 4, 5, 0)
    scales = (g.reshape(each.sources["src_scales"], (-1,)) for each in (x, w))
    bias = g.binary("mul", n[8], g.binary("mul", *scales)) if n.has(8) else None
    return _stored(g, n, _convolved(g, n, x, w, bias), 6)


@rule("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_product(g: Graph, n: Node) -> Tensor:
    codes = dynamically_quantized(n[0], range(len(n[0].shape)), "onnx")
    x = made("dequantize", n[0].shape, n[0].type, codes)
    return biased(g, product(g, x, _real(g, n, 1, 2, 3, -1)), n.optional(4))


@rule("com.microsoft.MatMulIntegerToFloat")
def _product_to_float(g: Graph, n: Node) -> Tensor:
    return biased(g, product(g, _real(g, n, 0, 2, 4, -2), _real(g, n, 1, 3, 5, -1)), n.optional(6))


@rule("com.microsoft.QAttention")
def _attention(g: Graph, n: Node) -> Tensor:
    require(not n.has(8) and not n.get("do_rotary", 0), "a past state or rotary embedding")
    whole = biased(g, g.matmul(_real(g, n, 0, 3, 6, -2), _real(g, n, 1, 4, 7, -1)), n[2])
    width = whole.shape[-1] // 3
    parts = [g.slice(whole, -1, i * width, (i + 1) * width) for i in range(3)]
    return attention_in_heads(g, n, parts, n.optional(5), None)


@rule("com.microsoft.MatMulNBits")
def _narrow_product(g: Graph, n: Node) -> Tensor:
    """Only its `accuracy_level` can allow int8 activations."""
    bits, block, k, columns = n.get("bits", 4), n.get("block_size"), n.get("K"), n.get("N")
    require(bits in (4, 8) and not n.has(4), f"{bits} bits, or an index of groups,")
    blocks, x = -(-k // block), n[0]
    values = _unpacked(n.inputs[1], bits, columns, blocks * block)
    if n.has(3):
        zeros = n.as_weight(_unpacked(n.inputs[3], bits, columns, blocks))
    else:  # The zero point is the middle value, so this makes them signed.
        zeros, values = None, values ^ 1 << bits - 1
    type = DType(f"{'u' if zeros else 's'}{bits}")
    scales = reshaped(n[2], (columns, blocks))
    wei = g.dequantize(n.as_weight(values.view(type.numpy)), scales, zeros, x.type)
    if missing := blocks * block - k:
        x = g.pad(x, [(0, 0)] * (len(x.shape) - 1) + [(0, missing)])
    x = as_int8_groups(x, block) if n.get("accuracy_level", 0) == _INT8_ACCURACY else x
    return biased(g, product(g, x, g.permute(wei, (1, 0))), n.optional(5))


def _unpacked(given: Value | None, bits: int, rows: int, length: int) -> Array:
    """A byte for each value. Each row starts at a byte, with the low bits."""
    require(getattr(given, "dtype", None) == np.uint8, "what is no constant of uint8")
    packed = np.asarray(given)
    if packed.size != rows * -(-length * bits // 8):
        raise InputError(f"{packed.size} bytes do not hold {rows} rows of {length} values")
    fields = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.ascontiguousarray(np.stack(fields, -1).reshape(rows, -1)[:, :length])
