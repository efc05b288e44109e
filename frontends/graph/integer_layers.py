"""Recognising the layers on integers that a model has spelled out with casts and arithmetic."""

from collections.abc import Sequence

from tilewright.frontends.graph.layers import Layers
from tilewright.frontends.graph.quantized import integers
from tilewright.frontends.graph.rewriting import rewritten
from tilewright.frontends.graph.tensor import (
    Tensor,
    algorithm,
    bare,
    base_of,
    made,
    ranked,
    reshaped,
)
from tilewright.problems import sizes, terms
from tilewright.problems.dtypes import DType


def on_integers(g: Layers, results: Sequence[Tensor]) -> list[Tensor]:
    """A product reads 8-bit weights that were to be widened, and itself widens a sum of s32."""

    def rule(_: Tensor, x: Tensor) -> Tensor | None:
        if x.op == "matmul" and (wei := _weights(g, x.sources["wei"])):
            return made(x.op, x.shape, x.type, {**x.sources, "wei": wei}, **x.options)
        if x.op == "pointwise" and (sums := _widened(x)) and sums.op in ("matmul", "conv"):
            return made(sums.op, sums.shape, x.type, sums.sources, **sums.options)
        return None

    return rewritten(results, rule)


def _widened(x: Tensor) -> Tensor | None:
    """The integers of which it is a cast to floats."""
    if x.op in ("cast", "reshape"):
        return (inner := _widened(x.src)) and reshaped(inner, x.shape)
    if x.op != "pointwise" or len(x.sources) != 1 or x.src.shape != x.shape:
        return None
    cast = terms.apply("real", terms.load(0, x.src.type, terms.aligned(x.shape)))
    return x.src if x.src.type.is_integer and x.options["term"] == cast else None


def _weights(g: Layers, x: Tensor) -> Tensor | None:
    """x as a `dequantize`, if it is `values`, `values * scales` or `(values - zeros) * scales`."""
    if sizes.ranges_in(x.shape) or x.type is DType.F64:
        return None
    if x.op == "permute":
        return (inner := _weights(g, x.src)) and g.permute(inner, x.options["order"])
    y, scales, zeros = bare(x), None, None
    if y.op == "cast":
        y = bare(y.src)
    if y.op == "binary" and algorithm(y) == "mul":
        y, scales = y.sources.values()
        if y.op == "binary" and algorithm(y) == "sub":
            y, offsets = y.sources.values()
            if not (zeros := _widened(offsets)) or zeros.type.bits > 32:
                return None
    if not (values := _widened(y)) or values.type not in (DType.S8, DType.U8):
        return None
    if base_of(values).op != "input":
        return None
    if not scales:
        return integers(reshaped(values, x.shape), None, x.type)
    if values.shape != bare(x).shape or scales.type is DType.F64 or len(x.shape) != 2:
        return None
    factors, offset = (each and _by_group(each, values, x) for each in (scales, zeros))
    if not factors or (zeros and not offset):
        return None
    return g.dequantize(reshaped(values, x.shape), factors, offset, x.type)


def _by_group(scales: Tensor, values: Tensor, matrix: Tensor) -> Tensor | None:
    """Those of the matrix, if `values` are it, or have each of its rows cut into groups."""
    if values.shape == matrix.shape:
        return scales
    own = ranked(scales, 3).shape
    if len(values.shape) == 3 and values.shape[0] == matrix.shape[0] and own[2] == 1:
        return reshaped(scales, own[:2])
    return None
