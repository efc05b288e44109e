"""Products of one input with several constant matrices as one product, read in slices."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod

from tilewright.frontends.graph.layers import Layers
from tilewright.frontends.graph.rewriting import rewritten
from tilewright.frontends.graph.tensor import VIEWS, Tensor, ancestry, made, reshaped

_WIDTH_STEP = 16
"""Slices of such widths stay aligned, so that every kernel reads them where they lie."""


def merged(g: Layers, results: Sequence[Tensor]) -> list[Tensor]:
    """A product that has post-ops other than a bias stays apart, and keeps them."""
    users: dict[Tensor, list[Tensor]] = defaultdict(list)
    for tensor in ancestry(results):
        for source in tensor.sources.values():
            users[source].append(tensor)

    def is_only_viewed(tensor: Tensor) -> bool:
        readers = users[tensor]
        return tensor not in results and all(
            user.op in VIEWS and (user.op != "reshape" or not {user} & {*results})
            for user in readers
        )

    families: dict[object, dict[Tensor, Tensor]] = defaultdict(dict)
    for product in filter(_is_projection, list(users)):
        first, *others = users[product]
        is_biased = not others and product not in results and _bias(first, product)
        if is_only_viewed(end := first if is_biased else product):
            wei = product.sources["wei"]
            families[product.src, wei.type, end.type][end] = product
    family_of = {end: family for family in families.values() if len(family) > 1 for end in family}
    if not family_of:
        return list(results)
    parts: dict[Tensor, Tensor] = {}

    def rule(old: Tensor, new: Tensor) -> Tensor | None:
        if old in family_of and old not in parts:
            product = (
                new
                if new.op == "matmul"
                else next(t for t in new.sources.values() if not t.constant)
            )
            parts.update(_slices(g, product, family_of[old]))
        return parts.get(old)

    return rewritten(results, rule)


def _is_projection(tensor: Tensor) -> bool:
    if tensor.op != "matmul" or tensor.constant or not (wei := tensor.sources["wei"]).constant:
        return False
    quantized = "dequantize" in (tensor.src.op, wei.op)
    return not quantized and prod(wei.shape[:-2]) == 1 and wei.shape[-1] % _WIDTH_STEP == 0


def _bias(end: Tensor, product: Tensor) -> Tensor | None:
    if end.op != "binary" or end.options["alg"] != "add" or end.shape != product.shape:
        return None
    constants = (x for x in end.sources.values() if x.constant)
    return next((x for x in constants if prod(x.shape) == x.shape[-1] == end.shape[-1]), None)


def _slices(g: Layers, model: Tensor, family: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """What replaces each end. `model` is one of the products, on the input as it now is."""
    wei = g.concat([product.sources["wei"] for product in family.values()], -1)
    shape = (*model.shape[:-1], wei.shape[-1])
    whole = made("matmul", shape, model.type, {"src": model.src, "wei": wei}, **model.options)
    biases = [_bias(end, product) for end, product in family.items()]
    if given := [bias for bias in biases if bias]:
        rows = [
            reshaped(bias, end.shape[-1:]) if bias else g.full(end.shape[-1:], 0, given[0].type)
            for bias, end in zip(biases, family, strict=True)
        ]
        whole = g.binary("add", whole, g.concat(rows, 0))
    start, slices = 0, {}
    for end in family:
        slices[end] = g.slice(whole, -1, start, start := start + end.shape[-1])
    return slices
