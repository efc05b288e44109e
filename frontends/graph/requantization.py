"""Keeping what lies between a `dequantize` and the next `quantize` within a layer's kernel."""

from collections import Counter
from collections.abc import Sequence
from math import prod

from tilewright.frontends.graph.layers import Layers
from tilewright.frontends.graph.rewriting import rewritten
from tilewright.frontends.graph.tensor import Tensor, algorithm, ancestry, made
from tilewright.problems.dtypes import DType


def requantized(g: Layers, results: Sequence[Tensor]) -> list[Tensor]:
    """A max pool takes the integers. A residual is added by post-ops, with the same roundings."""
    uses = Counter([*results, *(s for x in ancestry(results) for s in x.sources.values())])

    def rule(old: Tensor, x: Tensor) -> Tensor | None:
        if x.op == "pool" and algorithm(x) == "max" and _is_plain(x.src):
            pooled = made(x.op, x.shape, x.src.src.type, {"src": x.src.src}, **x.options)
            return made("dequantize", x.shape, x.type, {**x.src.sources, "src": pooled})
        if x.op == "quantize" and _is_plain(x.src) and _agree(x, x.src):
            return x.src.src
        if x.op != "binary" or algorithm(x) != "add":
            return None
        if not all(_is_plain(each) and each.shape == x.shape for each in x.sources.values()):
            return None
        pairs = zip(old.sources.values(), x.sources.values(), strict=True)
        fresh = [
            new for was, new in pairs if uses[was] == uses[was.src] == 1 and _is_round_trip(new)
        ]
        if len(fresh) == 2:
            return g.binary("add", *(_rounded(g, each) for each in fresh))
        if not fresh:
            return None
        (other,) = set(x.sources.values()) - set(fresh)
        scale, zero = _parameters(g, other)
        steps = g.binary("mul", _rounded(g, fresh[0]), g.binary("div", 1, scale))
        sources = {"src0": g.binary("sub", steps, zero), "src1": other.src}
        return g.binary("mul", made("binary", x.shape, x.type, sources, alg="add"), scale)

    return rewritten(results, rule)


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
    return x.src.op == "quantize" and _agree(x.src, x) and x.src.src.type is DType.F32


def _parameters(g: Layers, x: Tensor) -> tuple[Tensor, Tensor | int]:
    zero = x.sources.get("src_zero_points")
    return x.sources["src_scales"], g.cast(zero, DType.F32) if zero else 0


def _rounded(g: Layers, x: Tensor) -> Tensor:
    """The result of a round trip, without its integers."""
    scale, zero = _parameters(g, x)
    steps = g.eltwise("round", g.binary("mul", x.src.src, g.binary("div", 1, scale)))
    for alg, limit in zip(("max", "min"), x.src.type.limits, strict=True):
        steps = g.binary(alg, steps, g.binary("sub", float(limit), zero) if zero else limit)
    return g.binary("mul", steps, scale)
