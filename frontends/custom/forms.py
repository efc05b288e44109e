"""For each stock schedule, the built-in problem that is blocked as a declaration would be."""

from collections.abc import Callable
from math import prod

from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.expr import as_read, is_reduction, shape_of, stride_of
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.expr.reductions import extents_of
from tilewright.dsl.patterns.contraction import Contraction, EmbeddedContraction, Factor
from tilewright.dsl.patterns.rows import Rows
from tilewright.problems import parse
from tilewright.problems.drivers.matmul import Matmul
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.options import tag_text
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import generic
from tilewright.problems.tensor import Layout, TensorSpec
from tilewright.problems.values import dims_text, size_option


def _contraction(declaration: Declaration) -> Problem:
    product = EmbeddedContraction(declaration)
    op = product.contraction()
    batch, m, n, k = (axes.size for axes in (op.batch, op.m, op.n, op.k))

    def matrix(factor: Factor, shape: tuple[int, ...], transposed: bool) -> TensorSpec:
        layout = Layout.dense(shape, (0, 2, 1) if transposed else None)
        return TensorSpec(shape, factor.type or DType.F32, layout)

    src = matrix(op.a, (batch, m, k), not _lies_along_sum(op, op.a))
    wei = matrix(op.b, (batch, k, n), _lies_along_sum(op, op.b))
    dst = TensorSpec.plain((batch, m, n), DType.F32)
    return Matmul(src, dst, wei, None, not product.constant)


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


FORMS: dict[str, Callable[[Declaration], Problem | None]] = {
    "contraction": _contraction,
    "rows": _rows,
    "elementwise": lambda _: None,
}
