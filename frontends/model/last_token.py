"""An output for the last token alone, which spares the other tokens the work that leads to it."""

from collections.abc import Sequence
from functools import cache
from math import prod

from tilewright.frontends.graph.moves import Moves
from tilewright.frontends.graph.tensor import Tensor, ancestry, made, reshaped
from tilewright.problems import sizes, terms
from tilewright.problems.tensor import Shape


def last_token(g: Moves, results: Sequence[Tensor], length: int) -> list[Tensor]:
    """Each that is [batch, length, ...] as [batch, 1, ...]. All tokens still reach attention."""
    if not isinstance(length, sizes.Size):
        return [g.slice(x, 1, -1, None) if x.shape[1:2] == (length,) else x for x in results]
    cut = [x for x in results if x.shape[1:2] == (length,)]
    mixing = [x for x in ancestry(results) if x.op in ("sdpa", "append")]
    whole = set(ancestry([*mixing, *(x for x in results if x not in cut)]))

    def axes(x: Tensor) -> list[int]:
        names = length.ranges.keys()
        return [d for d, n in enumerate(x.shape) if names & sizes.ranges_in([n]).keys()]

    @cache
    def last(x: Tensor, axis: int) -> Tensor:
        """Tokens run fastest along `axis`, which may hold the batch too."""
        before, rows, after = x.shape[:axis], x.shape[axis] // length, x.shape[axis + 1 :]
        shape = (*before, rows, *after)
        if x not in whole and x.op == "reshape" and len(own := axes(x.src)) == 1:
            if prod(x.src.shape[own[0] + 1 :]) == prod(after):
                return reshaped(last(x.src, own[0]), shape)
        elif x not in whole and axes(x) == [axis] and _keeps_tokens_apart(x, axis):
            spanning = [s for s in x.sources.values() if axes(s)]
            if all(axes(s) == [axis] and s.shape[axis] == x.shape[axis] for s in spanning):
                sources = {n: last(s, axis) if axes(s) else s for n, s in x.sources.items()}
                return _remade(x, shape, sources)
        apart = reshaped(x, (*before, rows, length, *after))
        return reshaped(g.slice(apart, axis + 1, length - 1, None), shape)

    return [last(x, 1) if x in cut else x for x in results]


def _keeps_tokens_apart(x: Tensor, axis: int) -> bool:
    if x.op == "pointwise":
        parts = list(x.options["term"].walk())
        loads, at = [each for each in parts if each.op == "load"], terms.index(axis)
        return parts.count(at) == sum(each.operands[axis : axis + 1] == (at,) for each in loads)
    if x.op in ("matmul", "lnorm"):
        return axis < len(x.shape) - 1
    if x.op in ("slice", "softmax", "concat"):
        return bool(x.options["axis"] != axis)
    return x.op in ("eltwise", "binary", "cast", "reduction")


def _remade(x: Tensor, shape: Shape, sources: dict[str, Tensor]) -> Tensor:
    options = dict(x.options)
    if "term" in options:  # As in any term, a dimension of one element has no index.
        at = terms.aligned(shape)
        options["term"] = x.options["term"].mapped(lambda t: at[t.whole] if t.op == "index" else t)
    return made(x.op, shape, x.type, sources, **options)
