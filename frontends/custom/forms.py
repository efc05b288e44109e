"""For each stock schedule, the built-in problem that is blocked as a declaration would be."""

import warnings
from collections.abc import Callable
from math import prod

from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.expr import (
    Expr,
    Var,
    as_read,
    is_reduction,
    reads_in,
    shape_of,
    stride_of,
    variable,
    variables,
)
from tilewright.dsl.expr.attention import SCORES
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.expr.reductions import extents_of
from tilewright.dsl.patterns.attention import Attention
from tilewright.dsl.patterns.contraction import Contraction, Factor
from tilewright.dsl.patterns.embedded import EmbeddedContraction
from tilewright.dsl.patterns.rows import Rows
from tilewright.problems import parse
from tilewright.problems.attributes import Attributes, Quantizer
from tilewright.problems.drivers.matmul import Matmul
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.options import tag_text
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import generic
from tilewright.problems.tensor import Layout, TensorSpec
from tilewright.problems.values import dims_text, size_option
from tilewright.schedules.stock import CodedMatmul
from tilewright.targets.sizes import round_up


def _contraction(declaration: Declaration) -> Problem:
    product = EmbeddedContraction(declaration)
    op = product.contraction()
    batch, m, n, k = (axes.size for axes in (op.batch, op.m, op.n, op.k))
    k = round_up(k, group) if (group := op.run_of(op.b.scale, op.b.zero)) else k

    def matrix(factor: Factor, shape: tuple[int, ...], transposed: bool) -> TensorSpec:
        layout = Layout.dense(shape, (0, 2, 1) if transposed else None)
        return TensorSpec(shape, factor.type or DType.F32, layout)

    src = matrix(op.a, (batch, m, k), not _lies_along_sum(op, op.a))
    wei = matrix(op.b, (batch, k, n), _lies_along_sum(op, op.b))
    dst = TensorSpec.plain((batch, m, n), DType.F32)
    format = None if op.b.type else op.format
    if not format and op.b.scale is op.b.zero is None:
        return Matmul(src, dst, wei, None, not product.constant)

    def quantizers(value: Expr | None, type: DType) -> tuple[Quantizer, ...]:
        by = op.run_of(value)
        return () if value is None else (Quantizer("wei", type, *((6, (by, 1)) if by else (4,))),)

    scales, zeros = quantizers(op.b.scale, DType.F32), quantizers(op.b.zero, wei.type)
    attributes = Attributes(scales=scales, zero_points=zeros)
    return CodedMatmul(
        src, dst, wei, None, False, code_bits=format.bits if format else 0, attributes=attributes
    )


def _lies_along_sum(op: Contraction, factor: Factor) -> bool:
    (k, *others), found = op.k.extents, as_read(factor.quantized)
    if others or factor.type is None or found is None:
        return False
    return stride_of(Memory(op.problem).offset(found[0].name, found[1]), k) == 1


def _rows(declaration: Declaration) -> Problem:
    if (first := next(filter(is_reduction, declaration.tensors()), None)) is None:
        raise UnsupportedError("there is no reduction")
    kept, length = shape_of(first), prod(extents_of(first.op.body[0]).values())
    src = max(declaration.problem.inputs.values(), key=lambda spec: generic(prod(spec.shape)))
    whole = {d: (*kept[:d], length, *kept[d + 1 :]) for d, size in enumerate(kept) if size == 1}
    axis = next((d for d, shape in whole.items() if shape == src.shape), None)
    result = next(iter(declaration.problem.outputs.values())).shape
    if axis is None or result not in (kept, src.shape) or len(declaration.outputs) > 1:
        raise UnsupportedError(
            f"{first.name} is {list(kept)}; it must have the shape of the largest input, "
            f"{list(src.shape)}, but for a 1 where it reduces, and the one output either shape"
        )
    Rows(declaration)  # It may refuse.
    options = f"--dir=FWD_I --sdt={src.type} --stag={tag_text(src)} --axis={axis}"
    options += f" {size_option(src.shape)}"
    return parse(f"softmax {options} {dims_text(src.shape)}")


def _attention(declaration: Declaration) -> Problem:
    try:
        op, mask = Attention.of(declaration).sparse(mixes_heads=False)
        op.normalized(variable("mean", "float32"))
    except UnsupportedError as reason:
        if any(tensor.name.startswith(SCORES) for tensor in declaration.tensors()):
            warnings.warn(f"attention is not fused, and stores every score: {reason}", stacklevel=1)
        raise
    (b, h, i, e), d, j = (op.extents[var] for var in op.at), op.extents[op.d], op.extents[op.j]
    shapes = (b, h, i, d), (b, h // op.group, d, j), (b, h // op.group, j, e)
    type, *others = {op.stored_type(each) for each in (op.query, op.key, op.value)}
    type = type if type in (DType.BF16, DType.F16) and not others else DType.F32
    options = f"--dt={type} {size_option(*shapes)}"
    options += " --ktag=abdc" * (_stride(op, op.key, op.d) == 1)
    options += " --vtag=abdc" * (_stride(op, op.value, op.j) == 1)
    options += " --mask=causal_top_left" * (op.masks[2] is not None)
    options += " --mask=buffer_1d" * (mask is not None)
    return parse(f"sdpa {options} {dims_text(*shapes)}")


def _stride(op: Attention, operand: Expr, along: Var) -> int | None:
    """Of the first argument that an operand reads along a variable."""
    reads = (each for each in reads_in(operand) if along in variables(each[1]))
    tensor, at = next(reads, (None, []))
    return None if tensor is None else stride_of(Memory(op.problem).offset(tensor.name, at), along)


FORMS: dict[str, Callable[[Declaration], Problem | None]] = {
    "attention": _attention,
    "contraction": _contraction,
    "rows": _rows,
    "elementwise": lambda _: None,
    "lines": lambda _: None,
}
