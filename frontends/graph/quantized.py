"""The operands of layers on integers. Activations are quantized by their range at each call."""

from collections.abc import Collection

from tilewright.frontends.graph.tensor import (
    Tensor,
    algorithm,
    axis_of,
    floats,
    made,
    ranked,
    reshaped,
)
from tilewright.problems.dtypes import DType


def dynamically_quantized(
    src: Tensor, dims: Collection[int], alg: str, type: DType = DType.U8
) -> dict[str, Tensor]:
    """The sources of a `dequantize` that gives src again. Values share a scale along `dims`."""
    axes = {axis_of(floats(src), dim) for dim in dims}
    rows = tuple(1 if d in axes else size for d, size in enumerate(src.shape))
    values = made("dynamic_quantize", src.shape, type, {"src": src}, alg=alg, rows=rows)
    others = {"scales": DType.F32} | ({} if alg == "symmetric" else {"zero_points": type})
    return {"src": values} | {
        f"src_{kind}": made("output", rows, own, {"src": values}, output=f"dst_{kind}")
        for kind, own in others.items()
    }


def as_int8(src: Tensor, dims: Collection[int]) -> Tensor:
    """src as a layer reads it from u8. What cannot be negative needs no zero point."""
    sources = dynamically_quantized(src, dims, "symmetric" if is_rectified(src) else "asymmetric")
    return made("dequantize", src.shape, src.type, sources)


def as_signed(src: Tensor, dim: int) -> Tensor:
    """src as attention reads it from s8, with a scale for each run along a dimension."""
    sources = dynamically_quantized(src, [dim], "symmetric", DType.S8)
    return made("dequantize", src.shape, src.type, sources)


def as_int8_groups(src: Tensor, group: int) -> Tensor:
    """src as a product reads it from s8, with a scale for each group along its last dimension."""
    *rows, length = src.shape
    groups = reshaped(src, (*rows, length // group, group))
    values, scales = dynamically_quantized(groups, [-1], "symmetric", DType.S8).values()
    sources = {
        "src": reshaped(values, src.shape),
        "src_scales": reshaped(scales, groups.shape[:-1]),
    }
    return made("dequantize", src.shape, src.type, sources)


def integers(src: Tensor, zero_points: Tensor | None, type: DType = DType.F32) -> Tensor:
    """`src - zero_points` as floats, of which a layer reads src itself."""
    zeros = zero_points and ranked(zero_points, len(src.shape))
    return made("dequantize", src.shape, type, {"src": src, "src_zero_points": zeros})


def is_rectified(x: Tensor) -> bool:
    """Whether it cannot be negative."""
    if x.op in ("pool", "reshape", "permute", "slice", "concat"):
        return all(map(is_rectified, x.sources.values()))
    op = x.options.get("post_op")
    return bool(op and algorithm(x) in ("relu", "clip", "clip_v2") and op.alpha == 0 <= op.beta)
