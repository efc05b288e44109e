"""Making a graph's tensors anew, in order, with some replaced and none made twice."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from tilewright.frontends.graph.tensor import Tensor, ancestry, made, reshaped

Rule = Callable[[Tensor, Tensor], Tensor | None]
"""From a tensor as it was and as it now is, to what should take its place, if anything."""


def rewritten(results: Sequence[Tensor], rule: Rule) -> list[Tensor]:
    new: dict[Tensor, Tensor] = {}
    alike: dict[object, Tensor] = {}
    for old in ancestry(results):
        sources = {name: new[source] for name, source in old.sources.items()}
        key = old.op, old.shape, old.type, *sources.items(), repr(old.options)
        if old.op == "input":
            new[old] = old
        elif key in alike:
            new[old] = alike[key]
        elif old.op == "reshape":
            tensor = reshaped(sources["src"], old.shape)
            new[old] = alike[key] = rule(old, tensor) or tensor
        else:
            tensor = made(old.op, old.shape, old.type, sources, **old.options)
            new[old] = alike[key] = rule(old, tensor) or tensor
    return [new[result] for result in results]


def uses_in(results: Collection[Tensor]) -> Counter[Tensor]:
    """How often each tensor is read, or is a result."""
    return Counter([*results, *(s for x in ancestry(results) for s in x.sources.values())])
