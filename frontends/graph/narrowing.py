"""Computing one token alone where no other is read, as for a classifier or a decoder's logits."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from tilewright.frontends.graph.layers import Layers
from tilewright.frontends.graph.tensor import Tensor, ancestry, made, reshaped
from tilewright.problems import terms
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.tensor import Shape

_ELEMENTWISE = ("eltwise", "binary", "cast", "quantize", "dequantize")


class _Pick(NamedTuple):
    """The `position` in each run of so many tokens along an axis, which may hold a batch too."""

    axis: int
    length: int
    position: int

    def shape(self, x: Tensor, *tokens: int) -> Shape:
        runs = x.shape[self.axis] // self.length
        return (*x.shape[: self.axis], runs, *tokens, *x.shape[self.axis + 1 :])


def narrowed(g: Layers, results: Sequence[Tensor]) -> list[Tensor]:
    """A slice of one element moves up through all that keeps tokens apart and has no other use."""
    if not (plans := _plans(results)):
        return list(results)
    new: dict[Tensor, Tensor] = {}
    cut: dict[Tensor, Tensor] = {}

    def picked(x: Tensor, pick: _Pick) -> Tensor:
        if x in plans:
            return cut[x]
        if x.op == "dequantize" and (picks := _sources(x, pick)):  # A layer still reads integers.
            return remade(x, pick, picks)
        apart = reshaped(new[x], pick.shape(x, pick.length))
        return reshaped(
            g.slice(apart, pick.axis + 1, pick.position, pick.position + 1), pick.shape(x)
        )

    def remade(x: Tensor, pick: _Pick, picks: dict[str, _Pick]) -> Tensor:
        sources = {n: picked(s, picks[n]) if n in picks else new[s] for n, s in x.sources.items()}
        return _remade(x, pick.shape(x), sources)

    for x in ancestry(results):
        if x in plans:
            cut[x] = remade(x, *plans[x])
        elif _pick_of(x) and x.src in plans:
            new[x] = cut[x.src]
        else:
            new[x] = _remade(x, x.shape, {name: new[s] for name, s in x.sources.items()})
    return [new[x] for x in results]


def _remade(x: Tensor, shape: Shape, sources: dict[str, Tensor]) -> Tensor:
    if x.op == "input":
        return x
    if x.op == "reshape":
        return reshaped(sources["src"], shape)
    options, at = dict(x.options), terms.aligned(shape)
    if "term" in options and shape != x.shape:  # A dimension of one element has no index.
        options["term"] = options["term"].mapped(lambda t: at[t.whole] if t.op == "index" else t)
    return made(x.op, shape, x.type, sources, **options)


def _plans(results: Sequence[Tensor]) -> dict[Tensor, tuple[_Pick, dict[str, _Pick]]]:
    """For each tensor of which only a pick is needed: that, and the picks of its sources."""
    needs: dict[Tensor, _Pick | None] = dict.fromkeys(results)
    plans = {}
    for x in reversed(ancestry(results)):
        if (pick := needs[x]) and (picks := _sources(x, pick)):
            plans[x] = pick, picks
        else:
            picks = {"src": own} if (own := _pick_of(x)) else {}
        for name, source in x.sources.items():
            wanted = picks.get(name)
            needs[source] = wanted if needs.get(source, wanted) == wanted else None
    return plans


def _pick_of(x: Tensor) -> _Pick | None:
    if x.op != "slice" or x.shape[axis := x.options["axis"]] != 1 or x.constant:
        return None
    return _Pick(axis, x.src.shape[axis], x.options["start"])


def _sources(x: Tensor, pick: _Pick) -> dict[str, _Pick]:
    """The picks of its sources that give this one of x. There are none if x mixes tokens."""
    axis, extent = pick.axis, x.shape[pick.axis]
    if x.op == "reshape":
        for d, size in enumerate(x.src.shape):
            if prod(x.src.shape[d + 1 :]) == prod(x.shape[axis + 1 :]) and _holds(
                size, pick.length
            ):
                return {"src": pick._replace(axis=d)}
        return {}
    if x.op == "pointwise":
        spanning = _spanning(x, axis)
    elif x.op == "matmul" and axis == len(x.shape) - 2:
        spanning = ["src"]
    elif _keeps_apart(x, axis):
        spanning = [name for name, source in x.sources.items() if source.shape[axis] != 1]
    else:
        return {}
    fits = all(x.sources[name].shape[axis] == extent for name in spanning)
    return dict.fromkeys(spanning if fits else (), pick)


def _holds(size: int, length: int) -> bool:
    """Whether it is always a whole number of runs."""
    try:
        return size // length * length == size
    except UnsupportedError:
        return False


def _keeps_apart(x: Tensor, axis: int) -> bool:
    if x.op in ("slice", "softmax", "concat"):
        return bool(x.options["axis"] != axis)
    if x.op in ("matmul", "lnorm"):
        return axis < len(x.shape) - 1
    return x.op in (*_ELEMENTWISE, "reduction")


def _spanning(x: Tensor, axis: int) -> list[str]:
    """The sources that a term loads at its own token, if that is its only use of the position."""
    parts, at = list(x.options["term"].walk()), terms.index(axis)
    loads = [each for each in parts if each.op == "load"]
    own = [each.whole for each in loads if each.operands[axis : axis + 1] == (at,)]
    if parts.count(at) != len(own) or sum(each.whole in own for each in loads) != len(own):
        return []
    return [name for i, name in enumerate(x.sources) if i in own and "limits" not in x.options]
