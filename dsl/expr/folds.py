"""Reductions of several values that are written on `fold`: argmax, top-k and Welford's."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from tilewright.dsl.expr import INDEX, Expr, Tensor, cast, clamp, read, type_of
from tilewright.dsl.expr.operators import compute, real, shape, sizes_from, where
from tilewright.dsl.expr.recurrences import fold
from tilewright.problems.errors import InputError
from tilewright.problems.sizes import Size, greatest, least
from tilewright.problems.typed import Sizes

MOST_RANKS = 64
_LAST, _INFINITY = 2**31 - 1, 0x7F800000


def argmax(
    shape: Sequence[int], over: int, term: Callable[..., Expr], name: str | None = None
) -> Tensor:
    """Element [i, ...] is the first k below `over` with the greatest `term(i, ..., k)`, as s32.

    As in PyTorch, the first NaN wins.
    """
    (place,) = _ranked(_terms(shape, over, term), 1)
    return compute(shape, lambda *at: _within(place(*at), over), name)


def argmin(
    shape: Sequence[int], over: int, term: Callable[..., Expr], name: str | None = None
) -> Tensor:
    """As `argmax`, for the least term. The first NaN wins here too."""
    (place,) = _ranked(_terms(shape, over, term), 1, descending=False)
    return compute(shape, lambda *at: _within(place(*at), over), name)


def top_k(
    shape: Sequence[int], over: int, term: Callable[..., Expr], k: int
) -> tuple[Tensor, Tensor]:
    """The `k` greatest of `term(i, ..., j)` for j below `over`, and their j, both [i, ..., rank].

    They come greatest first. As in PyTorch, NaN is above all numbers. Of equal terms, the one with
    the lower index comes first. It takes a pass over the terms for each rank.
    """
    terms = _terms(shape, over, term)
    if not isinstance(k, int) or not 1 <= k <= min(least(over), MOST_RANKS):
        raise InputError(f"top_k takes a k from 1 to {min(least(over), MOST_RANKS)}, not {k!r}")
    places = _ranked(terms, k)

    def place(*at: Expr) -> Expr:
        chosen = places[-1](*at[:-1])
        for rank in reversed(range(k - 1)):
            chosen = where(at[-1] <= rank, places[rank](*at[:-1]), chosen)
        return _within(chosen, over)

    indices = compute((*shape, k), place)
    return compute((*shape, k), lambda *at: read(terms, *at[:-1], indices(*at))), indices


def welford(shape: Sequence[int], over: Sizes, term: Callable[..., Expr]) -> tuple[Tensor, Tensor]:
    """The mean of `term(i, ..., k)` for k below `over`, and their mean squared distance from it.

    It takes one pass, and loses nothing to cancellation when the mean is large.
    """

    def merged(a: Sequence[Expr], b: Sequence[Expr]) -> tuple[Expr, Expr, Expr]:
        count, gap = a[0] + b[0], b[1] - a[1]
        move = gap * (real(b[0]) / real(tirx.max(count, 1)))
        return count, a[1] + move, a[2] + b[2] + move * real(a[0]) * gap

    count, mean, squares = fold(shape, over, (0, 0.0, 0.0), lambda *at: (1, term(*at), 0), merged)
    return mean, compute(shape, lambda *at: squares(*at) / real(count(*at)))


def _terms(kept: Sequence[int], over: int, term: Callable[..., Expr]) -> Tensor:
    if not isinstance(over, int | Size) or greatest(over) >= _LAST:
        raise InputError(f"`over` is one size, below 2^31, along which to choose; not {over!r}")
    return compute((*sizes_from(kept), over), term)


def _within(place: Expr, over: int) -> Expr:
    """The clamp changes nothing, and shows that reads at this index are in bounds."""
    return cast(clamp(place, 0, over - 1), "int32")


def _ranked(terms: Tensor, count: int, descending: bool = True) -> list[Tensor]:
    """Where the first so many terms lie. Each is the best of those that follow the last."""
    keys = compute(shape(terms), lambda *at: _key(terms(*at), descending))
    *kept, over = shape(terms)
    nothing = -(2**63) if keys.dtype == INDEX else -(2**31), _LAST
    found: list[tuple[Tensor, ...]] = []

    def candidate(*at: Expr) -> Sequence[Any]:
        own = keys(*at), cast(at[-1], "int32")
        if not found:
            return own
        follows = _precedes([each(*at[:-1]) for each in found[-1]], own)
        return [
            tirx.Select(follows, x, cast(y, type_of(x))) for x, y in zip(own, nothing, strict=True)
        ]

    def better(a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        return [tirx.Select(_precedes(b, a), y, x) for x, y in zip(a, b, strict=True)]

    for _ in range(count):
        found.append(fold(kept, over, nothing, candidate, better))
    return [place for _, place in found]


def _precedes(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    return tirx.Or(a[0] > b[0], tirx.And(tirx.EQ(a[0], b[0]), a[1] < b[1]))


def _key(x: Expr, descending: bool) -> Expr:
    """An integer that is greater for a term that comes earlier. The two zeros are equal."""
    if "float" not in type_of(x):
        return x if descending else -1 - x
    bits = tirx.reinterpret("int32", cast(x, "float32"))
    size = bits & _LAST
    key = tirx.Select(bits < 0 if descending else bits >= 0, -size, size)
    return tirx.Select(size > _INFINITY, _LAST, key)
