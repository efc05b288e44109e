"""The text of post-ops, and the tensors that they read."""

import re

from tilewright.problems import masks, tags, values
from tilewright.problems.attributes import (
    BinaryOp,
    DepthwiseOp,
    EltwiseOp,
    GateOp,
    PostOp,
    PReluOp,
    SelectOp,
    SumOp,
)
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import ConflictError, InputError, UnsupportedError
from tilewright.problems.options import tag_text
from tilewright.problems.tensor import TensorSpec

MAX_POST_OPS = 32

# Algorithms that oneDNN lacks, with which a graph's kernels compute exactly what was written.
OWN_ELTWISE = {"divide": 1, "to_bf16": 0, "to_f16": 0}
# How many of alpha and beta each algorithm reads.
ELTWISE = {
    **dict.fromkeys(("abs", "exp", "gelu_erf", "gelu_tanh", "log", "logistic", "mish"), 0),
    **dict.fromkeys(("round", "sqrt", "square", "tanh"), 0),
    **dict.fromkeys(("elu", "relu", "soft_relu", "swish"), 1),
    **dict.fromkeys(("clip", "clip_v2", "hardsigmoid", "hardswish", "linear", "pow"), 2),
    **OWN_ELTWISE,
}
BINARY = ("add", "sub", "mul", "div", "min", "max", "eq", "ne", "lt", "le", "gt", "ge")


def eltwise_name(text: str) -> str:
    """The short name of an algorithm. The `_dst` forms differ only in backward propagation."""
    name = re.sub(r"^eltwise_|(_use)?_dst(_for_bwd)?$", "", text.lower())
    return "soft_relu" if name == "srelu" else name


def eltwise(alg: str, alpha: float, beta: float) -> EltwiseOp:
    """The operation, with zeros for the parameters that its algorithm does not read."""
    if alg in ("clip", "clip_v2") and alpha > beta:
        raise ConflictError(f"{alg} needs alpha <= beta, not {alpha:g} and {beta:g}")
    if alg == "divide" and abs(alpha) < 2**-149:
        raise ConflictError("divide divides by alpha, which is 0 in f32")
    if alg == "soft_relu" and alpha == 0:
        raise ConflictError("soft_relu divides by alpha, which is 0; softplus has an alpha of 1")
    return EltwiseOp(alg, *(alpha, beta)[: ELTWISE[alg]])


def read(text: str, dst: TensorSpec, policies: dict[str, int]) -> PostOp:
    """One entry of `--attr-post-ops`, applied to a tensor like `dst`."""
    written, _, rest = text.partition(":")
    name = eltwise_name(written).removeprefix("binary_")

    def operand(mask_text: str, tag: str) -> tuple[int, str]:
        mask = masks.read(mask_text or "common", policies) & masks.of(dst.shape)
        spec = _operand(dst, dst.type, mask, tag or "any")
        return mask, tag_text(spec, tags.plain_tag_of(dst)) or "any"

    if name in ELTWISE:
        alpha, beta, scale = values.fields(rest, 3, f"{name}[:ALPHA[:BETA]]")
        values.real(scale or "1")  # since oneDNN 3 the third field has no meaning
        return eltwise(name, values.real(alpha or "0"), values.real(beta or "0"))
    if name in BINARY:
        type, mask, tag, strides = values.fields(rest, 4, f"{name}:DT[:MASK[:TAG]]")
        if strides:
            raise UnsupportedError("strides on a post-op's operand are not supported")
        return BinaryOp(name, _operand_type(name, type), *operand(mask, tag))
    if name == "select":
        form = "select:DT[.MASK[.TAG]][:CONDITION_MASK[.TAG]]"
        other, condition = values.fields(rest, 2, form)
        type, mask, tag = values.fields(other, 3, form, ".")
        first = operand(mask, tag)
        mask, tag = values.fields(condition, 2, form, ".")
        second = operand(mask or "per_tensor", tag)
        return SelectOp(_operand_type(name, type), first[0], second[0], first[1], second[1])
    if name == "prelu":
        return PReluOp(operand(values.fields(rest, 1, "prelu[:MASK]")[0], "any")[0])
    if name == "sum":
        return _sum(rest, dst.type)
    if name == "dw":
        return _depthwise(rest)
    if name == "gate":
        activation = read(rest, dst, policies) if rest else None
        if not isinstance(activation, EltwiseOp | None):
            raise InputError(f"gate takes an eltwise op, such as swish:1, not {values.quote(rest)}")
        return GateOp(activation)
    known = ", ".join((*sorted(ELTWISE), *BINARY, "select", "prelu", "sum", "dw", "gate"))
    raise InputError(f"{values.quote(written)} is not a post-op: {known}")


def write(op: PostOp) -> str:
    match op:
        case EltwiseOp():
            parts = [op.alg, values.real_text(op.alpha), values.real_text(op.beta)]
            return _join(parts, ["", "0", "0"])
        case BinaryOp():
            return _join([op.alg, op.type, str(op.mask), op.tag], ["", "", "0", "any"])
        case SelectOp():
            other = f"{op.type}.{op.mask}.{op.tag}".removesuffix(".any")
            return f"select:{other}:{op.condition_mask}.{op.condition_tag}".removesuffix(".any")
        case SumOp():
            parts = ["sum", values.real_text(op.scale), str(op.zero_point), op.type or ""]
            return _join(parts, ["", "1", "0", ""])
        case PReluOp():
            return _join(["prelu", str(op.mask)], ["", "0"])
        case GateOp():
            return f"gate:{write(op.activation)}" if op.activation else "gate"
        case DepthwiseOp():
            return f"dw:k{op.kernel}s{op.stride}p{op.padding}:{op.type}"


def tensors(op: PostOp, name: str, dst: TensorSpec) -> dict[str, TensorSpec]:
    """The inputs that an element-wise post-op called `name` adds."""
    match op:
        case BinaryOp():
            return {name: _operand(dst, op.type, op.mask, op.tag)}
        case SelectOp():
            return {
                name: _operand(dst, op.type, op.mask, op.tag),
                f"{name}_condition": _operand(dst, DType.S8, op.condition_mask, op.condition_tag),
            }
        case PReluOp():
            return {name: _operand(dst, DType.F32, op.mask, "any")}
        case SumOp():
            return {"dst": dst}
    return {}


def _operand(dst: TensorSpec, type: DType, mask: int, tag: str) -> TensorSpec:
    shape = masks.apply(mask, dst.shape)
    tag = tags.plain_tag_of(dst) if tag in ("any", "undef") else tag
    return TensorSpec(shape, type, tags.layout(tag, shape))


def _operand_type(name: str, text: str) -> DType:
    if not text:
        raise InputError(f"{name} needs the type of its operand, as in {name}:f32")
    return values.dtype(text)


def _sum(text: str, dst: DType) -> SumOp:
    scale, zero_point, type_text = values.fields(text, 3, "sum[:SCALE[:ZERO_POINT[:DT]]]")
    type = dst if type_text in ("", "undef") else values.dtype(type_text)
    if type.bits != dst.bits:
        raise ConflictError(f"sum cannot read a dst of {dst} as {type}, which has another size")
    return SumOp(
        values.real(scale or "1"),
        values.integer(zero_point or "0", least=-(2**31)),
        None if type == dst else type,
    )


def _depthwise(text: str) -> DepthwiseOp:
    window, type = values.fields(text, 2, "dw:kKsSpP[:DST_DT]")
    match = re.fullmatch(r"k([0-9]+)s([0-9]+)p([0-9]+)", window)
    if not match:
        raise InputError(f"{values.quote(window)} is not a window such as k3s1p1")
    kernel, stride = values.integer(match[1], 1), values.integer(match[2], 1)
    return DepthwiseOp(kernel, stride, values.integer(match[3]), values.dtype(type or "f32"))


def _join(parts: list[str], defaults: list[str]) -> str:
    while parts[-1] == defaults[len(parts) - 1]:
        parts = parts[:-1]
    return ":".join(parts)
