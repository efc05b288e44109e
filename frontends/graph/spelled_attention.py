"""Recognising `softmax(query @ key * scale + mask) @ value` among a graph's tensors."""

from functools import partial, reduce
from math import isfinite, prod

from tilewright.frontends.graph.layers import Layers
from tilewright.frontends.graph.programs import unexpanded, uniform
from tilewright.frontends.graph.tensor import (
    VIEWS,
    Tensor,
    algorithm,
    bare,
    made,
    ranked,
    reshaped,
    scaling,
    stored_as,
)
from tilewright.problems.dtypes import DType
from tilewright.problems.tensor import Shape

_TYPES = (DType.F32, DType.BF16, DType.F16)
_HIDES = -1e9
"""A score that is replaced by this or less has no weight, unless all in its row are."""
_ABSORBS = -1e30
"""Added to any score, this is all that is left of it."""


def attention_at(g: Layers, product: Tensor) -> Tensor | None:
    weights, value = product.sources.values()
    softmax = _uncast(_unguarded(_uncast(weights)))
    if softmax.op != "softmax" or algorithm(softmax) != "softmax" or len(softmax.shape) < 3:
        return None
    rows = softmax.shape[-2:]
    if softmax.options["axis"] != len(softmax.shape) - 1 or weights.shape[-2:] != rows:
        return None
    shape = (softmax.shape[0], prod(softmax.shape[1:-2]), *rows)
    if not (found := _scores(g, softmax.src, shape)) or prod(product.shape[:-2]) != prod(shape[:2]):
        return None
    scores, scale, masks = found
    (query, a), (key, b) = map(_unscaled, scores.sources.values())
    if scores.shape[-2:] != rows or any(x.type != product.type for x in (query, key, value)):
        return None
    batches = (prod(x.shape[:-2]) for x in (query, key, value))
    if product.type not in _TYPES or any(count != prod(shape[:2]) for count in batches):
        return None
    if not isfinite(scale := scale * a * b) or scale <= 0 or product.constant:
        return None
    query, key, value = (reshaped(x, (*shape[:2], *x.shape[-2:])) for x in (query, key, value))
    key = g.permute(swapped_back(g, key) or key, (0, 1, 3, 2))
    mask = reduce(partial(g.binary, "add"), masks) if masks else None
    return reshaped(g.attention(query, key, value, mask, scale=scale), product.shape)


def swapped_back(g: Layers, x: Tensor) -> Tensor | None:
    """A transposition for which the batch dimensions were merged and split again, without that."""
    if x.op != "reshape" or x.src.op != "permute" or x.src.src.op != "reshape":
        return None
    inner, rank = x.src.src, len(x.shape)
    *batch, a, b = range(max(2, len(inner.shape)))
    if x.src.options["order"] != (*batch, b, a) or x.shape[-2:] != x.src.shape[-2:]:
        return None
    whole = reshaped(inner, (*x.shape[:-2], *inner.shape[-2:]))
    return g.permute(whole, (*range(rank - 2), -1, -2)) if whole is inner.src else None


def _scores(g: Layers, x: Tensor, shape: Shape) -> tuple[Tensor, float, list[Tensor]] | None:
    """The product that x comes from, its factor, and what is added to that."""
    scale, masks = 1.0, []

    def add(mask: Tensor, host: Tensor) -> None:
        mask = ranked(unexpanded(mask), len(host.shape))
        if prod(mask.shape[:-2]) == 1:
            mask = reshaped(mask, mask.shape[-2:])
        elif host.shape != shape:
            whole = g.expand(mask, (*host.shape[:-2], -1, -1))
            mask = reshaped(whole, (*shape[:2], *mask.shape[-2:]))
        masks.append(mask if scale == 1 else g.binary("mul", mask, scale))

    while (x := _uncast(x)).op != "matmul":
        sources = list(x.sources.values())
        if x.shape[-2:] != shape[-2:] or prod(x.shape) != prod(shape):
            return None
        if scaled := scaling(x):
            x, scale = scaled[0], scale * scaled[1]
        elif algorithm(x) == "add" and x.op == "binary":
            inner, mask = sorted(sources, key=lambda source: _distance(source, shape))
            add(mask, x)
            x = inner
        elif (filled := _filled(x)) and filled[3] * scale <= _HIDES:
            test, inner, keeps, fill = filled
            choices = (0.0, min(fill, _ABSORBS))[:: 1 if keeps else -1]
            add(g.where(unexpanded(test), *choices), x)
            x = inner
        else:
            return None
    return (x, scale, masks) if prod(x.shape) == prod(shape) else None


def _distance(x: Tensor, shape: Shape, reach: int = 6) -> int:
    """How many operations back a product of that size lies."""
    if (x := bare(x)).op == "matmul" and prod(x.shape) == prod(shape):
        return 0
    sources = x.sources.values() if reach and prod(x.shape) == prod(shape) else ()
    return 1 + min((_distance(source, shape, reach - 1) for source in sources), default=100)


def _filled(x: Tensor) -> tuple[Tensor, Tensor, bool, float] | None:
    """Of a `where` between a tensor and a number: the condition, the tensor, whether the condition
    keeps that, and the number."""
    if algorithm(x) != "where" or x.options["term"].op != "where":
        return None
    test, *tensors = x.sources.values()
    _, *sides = x.options["term"].operands
    if any(side.op not in ("load", "number") for side in sides):
        return None
    choices = [tensors[side.whole - 1] if side.op == "load" else side.value for side in sides]
    for kept, other in (choices, choices[::-1]):
        fill = uniform(other) if isinstance(other, Tensor) else other
        if isinstance(kept, Tensor) and kept.shape == x.shape and isinstance(fill, float):
            return test, kept, kept is choices[0], fill
    return None


def _uncast(x: Tensor) -> Tensor:
    x = bare(x)
    return _uncast(x.src) if x.op == "cast" and x.type in _TYPES else x


def _unguarded(x: Tensor) -> Tensor:
    """Without the `where(isnan(x), 0, x)` that gives a wholly masked row zeros, as ours has."""
    if not (filled := _filled(x)):
        return x
    test, inner, keeps, fill = filled
    tests_it = algorithm(bare(test)) == "isnan" and bare(bare(test).src) is bare(inner)
    return inner if tests_it and not keeps and fill == 0 else x


def _unscaled(x: Tensor) -> tuple[Tensor, float]:
    """It without the factor of it or of what it is a view of, and that factor."""
    if scaled := scaling(x):
        return stored_as(scaled[0], x.type), scaled[1]
    if x.op not in VIEWS or (found := _unscaled(x.src))[0] is x.src:
        return x, 1.0
    if x.op == "reshape":
        return reshaped(found[0], x.shape), found[1]
    return made(x.op, x.shape, x.type, {"src": found[0]}, **x.options), found[1]
