"""A decoder whose past keys and values become a cache that a context owns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral

from tilewright.frontends.graph.programs import formula
from tilewright.frontends.graph.rewriting import rewritten
from tilewright.frontends.graph.tensor import Tensor, ancestry, base_of, made, stored_type
from tilewright.frontends.model.assembly import Assembly
from tilewright.frontends.model.dimensions import GivenSizes, require_all
from tilewright.problems import sizes
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.model import Model
from tilewright.problems.ports import Cache
from tilewright.problems.terms import Spans

_TOKENS = 2
"""The dimension of [batch, heads, tokens, size] along which keys and values grow."""
_MASK = "attention_mask"


class Decoder(Assembly):
    """How many tokens the cache holds is a size, which a context gives. So the past is a view of
    the cache, and the mask and the positions follow from sizes alone."""

    def __init__(self, label: str, quantize: str | None, capacity: int, last_token: bool) -> None:
        super().__init__(label, quantize)
        self._is_last_only: bool = last_token
        if not isinstance(capacity, Integral) or not 2 <= capacity <= sizes.MOST // 2:
            raise InputError(f"cache is {capacity!r}; give the most tokens, from 2, as in 2048")
        self._capacity: int = int(capacity)
        self._name: str = self.identifier("past")
        self._past: int = sizes.Size(self._name, 0, self._capacity - 1)
        self._length: int = 1
        self._batch: int = 1
        self._caches: dict[Tensor, str] = {}

    def matched(self, dimensions: Mapping[str, Sequence[str]], given: GivenSizes) -> dict[str, int]:
        free = {name: at for name, at in dimensions.items() if not {name, *at} & {*given}}
        pasts = [name for name, at in free.items() if any(p.endswith(f".{_TOKENS}") for p in at)]
        if not pasts:
            raise InputError(
                "cache needs past keys and values among the inputs, as [batch, heads, past, size] "
                "with a dynamic past that has no range in sizes"
            )
        totals = [n for n, at in dimensions.items() if _only_in_mask(at)]
        rest = {name: at for name, at in dimensions.items() if name not in (*pasts, *totals)}
        found = super().matched(rest, given)
        if (tokens := _tokens_among(rest)) is not None:
            require_all({tokens: rest[tokens]}, found)
            self._length = found[tokens]
        if sizes.greatest(self._length) > self._capacity:
            raise InputError(f"a call may have more tokens than a cache of {self._capacity} holds")
        found |= dict.fromkeys(pasts, self._past)
        return found | dict.fromkeys(totals, self._past + self._length)

    def input(self, name: str, shape: Sequence[int], type: str) -> Tensor:
        g, kind, total = self.graph, stored_type(type), self._past + self._length
        if len(shape) == 4 and shape[_TOKENS] == self._past and not kind.is_integer:
            # It has room at every point of the ranges, so that no kernel can write past its end.
            room = [*map(sizes.greatest, (*shape[:_TOKENS], total, shape[-1]))]
            view = g.input(self.identifier(name), room, type)
            self._caches[view], self._batch = name, shape[0]
            for dim, size in enumerate(shape):
                view = g.slice(view, dim, 0, size)
            return view
        if name == _MASK and list(shape[1:]) == [total]:
            return g.full(shape, 1, kind)
        if name in ("position_ids", "cache_position") and list(shape[-1:]) == [self._length]:
            at = g.arange(self._past, total)
            at = g.binary("min", at, self._capacity - 1) if name == "position_ids" else at
            return g.cast(g.expand(at, shape), kind)
        return super().input(name, shape, type)

    def model(self, outputs: Mapping[str, tuple[Tensor, str]]) -> Model:
        presents = {x for x, _ in outputs.values() if self._cache_of(x)}
        grown = [self._cache_of(x) for x in presents]
        for cache, name in self._caches.items():
            if grown.count(cache) != 1:
                raise UnsupportedError(
                    f"{name} cannot become state: one output must be it with the "
                    f"{sizes.spelled(self._length)} new tokens joined on"
                )

        def appended(old: Tensor, new: Tensor) -> Tensor | None:
            if old not in presents:
                return None
            sources = {"src": new.sources["src1"], "cache": base_of(new.src)}
            return made("append", new.shape, new.type, sources, axis=_TOKENS)

        kept = {name: each for name, each in outputs.items() if each[0] not in presents}
        results = rewritten([x for x, _ in kept.values()], appended)
        self._check_positions(results)
        if self._is_last_only:
            g, tokens = self.graph, (self._length,)
            results = [g.slice(x, 1, -1, None) if x.shape[1:2] == tokens else x for x in results]
        model = super().model({n: (x, kept[n][1]) for n, x in zip(kept, results, strict=True)})
        state = {cache.options["name"]: cache.options["spec"] for cache in self._caches}
        network = replace(model.network, results=(*model.network.results, *state.items()))
        held = Cache(self._name, self._capacity, self._length, self._batch)
        return replace(model, network=network, state=tuple(state), cache=held)

    def _cache_of(self, x: Tensor) -> Tensor | None:
        """The cache whose past x is, with the new tokens after it."""
        if x.op != "concat" or len(x.sources) != 2 or x.options["axis"] != _TOKENS:
            return None
        past, new = x.sources.values()
        while past.op == "slice" and past.options["start"] == 0:
            past = past.src
        fits = (x.src.shape[_TOKENS], new.shape[_TOKENS]) == (self._past, self._length)
        return past if past in self._caches and fits and x.type == past.type else None

    def _check_positions(self, results: Sequence[Tensor]) -> None:
        for lookup in (x for x in ancestry(results) if "limits" in x.options):
            _, *indices = lookup.sources.values()
            for ids, (_, high) in zip(indices, lookup.options["limits"], strict=True):
                if (term := formula(ids)) and not isinstance(high, sizes.Size):
                    _, reach = Spans(ids.shape, {})(term)
                    if self._name in sizes.ranges_in([reach]) and sizes.greatest(reach) > high:
                        raise InputError(
                            f"the model has a table of {high + 1} positions, too few for a cache "
                            f"of {self._capacity}"
                        )


def _tokens_among(dimensions: Mapping[str, Sequence[str]]) -> str | None:
    """The second dimension of the first input in which that is dynamic."""
    return next((n for n, at in dimensions.items() if any(p.endswith(".1") for p in at)), None)


def _only_in_mask(places: Sequence[str]) -> bool:
    return [place for place in places if "." in place] == [f"{_MASK}.1"]
