"""Keeping what lies between a `dequantize` and the next `quantize` within a layer's kernel."""

from collections.abc import Sequence
from itertools import permutations
from math import prod

from tilewright.frontends.graph.layers import Layers
from tilewright.frontends.graph.rewriting import rewritten, uses_in
from tilewright.frontends.graph.tensor import Tensor, algorithm, made
from tilewright.problems.dtypes import DType


def requantized(g: Layers, results: Sequence[Tensor]) -> list[Tensor]:
    """A max pool takes the integers. A residual is added by post-ops, with the same roundings."""
    uses = uses_in(results)

    def rule(old: Tensor, x: Tensor) -> Tensor | None:
        if x.op == "pool" and algorithm(x) == "max" and _is_plain(x.src):
            pooled = made(x.op, x.shape, x.src.src.type, {"src": x.src.src}, **x.options)
            return made("dequantize", x.shape, x.type, {**x.src.sources, "src": pooled})
        if x.op == "quantize" and _is_plain(x.src) and _agree(x, x.src):
            return x.src.src
        if x.op != "binary" or algorithm(x) != "add":
            return None
        if any(each.shape != x.shape or each.type is not DType.F32 for each in x.sources.values()):
            return None
        pairs = zip(old.sources.values(), x.sources.values(), strict=True)
        fresh = [
            new for was, new in pairs if _is_round_trip(new) and uses[was] == uses[was.src] == 1
        ]
        if len(fresh) == 2:
            return g.binary("add", *(_rounded(g, each) for each in fresh))
        for first, other in permutations(x.sources.values()):
            if _is_plain(other) and (first in fresh or _follows_layer(first)):
                scale, zero = _parameters(g, other)
                steps = _over(g, _rounded(g, first) if first in fresh else first, scale)
                sources = {"src0": g.binary("sub", steps, zero), "src1": other.src}
                return g.binary("mul", made("binary", x.shape, x.type, sources, alg="add"), scale)
        return None

    return _without_divisions(g, rewritten(results, rule))


def _without_divisions(g: Layers, results: Sequence[Tensor]) -> list[Tensor]:
    """Dividing by the scale would take an epilogue longer than a short sum does."""
    uses = uses_in(results)

    def rule(old: Tensor, x: Tensor) -> Tensor | None:
        if x.op != "quantize" or x.src.type is not DType.F32 or uses[old.src] > 1:
            return None
        scale = x.sources["dst_scales"]
        if not (scale.constant and scale.type is DType.F32 and _follows_layer(x.src)):
            return None
        sources = {
            "src": _over(g, x.src, scale),
            "dst_zero_points": x.sources.get("dst_zero_points"),
        }
        return made(x.op, x.shape, x.type, sources)

    return rewritten(results, rule)


def _over(g: Layers, x: Tensor, scale: Tensor) -> Tensor:
    """x / scale as a product. It joins one with a constant that comes just before it."""
    factor = x.sources["src1"] if x.op == "binary" and algorithm(x) == "mul" else None
    if factor and factor.constant and x.src.type is factor.type is DType.F32:
        return g.binary("mul", x.src, g.binary("div", factor, scale))
    return g.binary("mul", x, g.binary("div", 1, scale))


def _follows_layer(x: Tensor) -> bool:
    """Whether it may be computed by a layer's post-ops."""
    while x.op in ("eltwise", "binary"):
        x = max(x.sources.values(), key=lambda t: (not t.constant, t.type is x.type, t.number))
    return x.op in ("conv", "matmul")


def _is_plain(x: Tensor) -> bool:
    """Whether it is bytes, dequantized to f32 by one constant scale and zero point."""
    if x.op != "dequantize" or x.type is not DType.F32 or x.src.type.bits != 8:
        return False
    _, *others = x.sources.values()
    return "src_scales" in x.sources and all(t.constant and prod(t.shape) == 1 for t in others)


def _agree(quantize: Tensor, dequantize: Tensor) -> bool:
    first, second = (list(each.sources.values())[1:] for each in (quantize, dequantize))
    return first == second and quantize.type is dequantize.src.type


def _is_round_trip(x: Tensor) -> bool:
    return (
        _is_plain(x) and x.src.op == "quantize" and _agree(x.src, x) and x.src.src.type is DType.F32
    )


def _parameters(g: Layers, x: Tensor) -> tuple[Tensor, Tensor | int]:
    zero = x.sources.get("src_zero_points")
    return x.sources["src_scales"], g.cast(zero, DType.F32) if zero else 0


def _rounded(g: Layers, x: Tensor) -> Tensor:
    """The result of a round trip, without its integers."""
    scale, zero = _parameters(g, x)
    steps = g.eltwise("round", _over(g, x.src.src, scale))
    for alg, limit in zip(("max", "min"), x.src.type.limits, strict=True):
        steps = g.binary(alg, steps, g.binary("sub", float(limit), zero) if zero else limit)
    return g.binary("mul", steps, scale)
