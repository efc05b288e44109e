"""Fixed scales from sample requests, so that convolutions hand each other bytes."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

import numpy as np

from tilewright.frontends.graph.layers import Layers
from tilewright.frontends.graph.quantized import is_rectified
from tilewright.frontends.graph.rewriting import rewritten, uses_in
from tilewright.frontends.graph.tensor import Tensor, algorithm, ancestry, made
from tilewright.frontends.model.rounding import Array
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError

Observer: TypeAlias = Callable[[Sequence[Tensor]], list[tuple[float, float]]]
"""From tensors to the least and the greatest value of each, and of 0, over the requests."""


def calibrated(
    g: Layers,
    results: Sequence[Tensor],
    layers: Collection[Tensor],
    observe: Observer,
    constant: Callable[[str, Array], Tensor],
) -> list[Tensor]:
    """Each of the `layers` reads u8. So does a residual add, or the float copy would stay too."""
    if not layers:
        raise InputError(
            "calibration is for convolutions in f32, and the model has none to take it"
        )
    tensors = ancestry(results)
    uses = uses_in(results)
    adds = {x for x in tensors if x.op == "binary" and algorithm(x) == "add"}
    stored = {x.src for x in layers}
    for pair in (sorted(x.sources.values(), key=lambda t: t.number) for x in adds):
        if all(x in layers and uses[x] == 1 for x in pair):  # The first waits for the second.
            stored.add(pair[0])
    ordered = [x for x in tensors if x in stored]
    ranges = dict(zip(ordered, observe(ordered), strict=True))
    bytes_of: dict[Tensor, Tensor] = {}

    def rule(old: Tensor, x: Tensor) -> Tensor:
        if old in layers or old in adds:
            sources = {n: bytes_of.get(old.sources[n], s) for n, s in x.sources.items()}
            x = made(x.op, x.shape, x.type, sources, **x.options)
        if old in ranges:
            bytes_of[old] = _through_bytes(g, x, *ranges[old], constant)
        return x

    for x in (x for x in ordered if x.op == "input"):
        rule(x, x)
    return rewritten(results, rule)


def _through_bytes(
    g: Layers, x: Tensor, low: float, high: float, constant: Callable[[str, Array], Tensor]
) -> Tensor:
    step = (high - low) / 255 or 1
    scale = constant("scale", np.array([step], np.float32))
    zero = constant("zero_point", np.array([round(-low / step)], np.uint8)) if low else None

    def codes(x: Tensor) -> Tensor:
        if x.op == "pool" and algorithm(x) == "max":
            return made(x.op, x.shape, DType.U8, {"src": codes(x.src)}, **x.options)
        saturates = algorithm(x) == "relu" and is_rectified(x) and not zero
        return g.quantize(x.src if saturates else x, DType.U8, scale, zero)

    return g.dequantize(codes(x), scale, zero)
