"""Attention with an author's functions of the scores and of the positions."""

from collections.abc import Callable
from inspect import signature
from itertools import count
from math import inf, sqrt

import numpy as np
from tvm import tirx

from tilewright.dsl.expr import Expr, Tensor, read, type_of
from tilewright.dsl.expr.integers import cast
from tilewright.dsl.expr.operators import as_expr, compute, current, real, reduce, shape
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.sizes import Size

SCORES = "attention_scores"
"""How the name of the first product begins."""


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score: Callable[..., Expr] | None = None,
    mask: Callable[..., Expr] | None = None,
    scale: Expr | float | None = None,
) -> Tensor:
    """`softmax(score(query @ key.T * scale)) @ value`, over the keys that `mask` lets a query see.

    `query` is [B, H, L, D], `key` [B, G, S, D] and `value` [B, G, S, E], where G divides H. The
    functions are `score(score, batch, head, query, key)` and `mask(batch, head, query, key)`, as in
    PyTorch's `flex_attention`. The scale is 1 / sqrt(D) unless it is given. A query that sees no
    key gets zeros.
    """
    rows, keys, head_size, width, group = _sizes(shape(query), shape(key), shape(value))
    _require_parameters("score", score, "score, batch, head, query, key")
    _require_parameters("mask", mask, "batch, head, query, key")
    factor = real(1 / sqrt(head_size) if scale is None else scale)

    def product(b: Expr, h: Expr, i: Expr, j: Expr, d: Expr) -> Expr:
        return real(read(query, b, h, i, d)) * real(read(key, b, h // group, j, d))

    scores = reduce((*rows, keys), head_size, product, name=_unused(SCORES))

    def logit(*at: Expr) -> Expr:
        x: Expr = tirx.Mul(read(scores, *at), factor)
        x = x if score is None else real(as_expr(score(x, *at)))
        return x if mask is None else tirx.Select(_condition(mask(*at)), x, real(-inf))

    logits = compute((*rows, keys), logit, _unused("attention_logits"))

    def along_row(x: Tensor, how: str) -> Tensor:
        name = _unused(f"attention_{how}")
        return reduce((*rows, 1), keys, lambda b, h, i, _, j: read(x, b, h, i, j), how, name)

    row_max, lowest = along_row(logits, "max"), real(float(np.finfo(np.float32).min))

    def power(*at: Expr) -> Expr:
        return tirx.exp(read(logits, *at) - tirx.Max(lowest, read(row_max, *at[:3], 0)))

    powers = compute((*rows, keys), power, _unused("attention_powers"))
    total = along_row(powers, "sum")

    def weighted(b: Expr, h: Expr, i: Expr, e: Expr, j: Expr) -> Expr:
        return read(powers, b, h, i, j) * real(read(value, b, h // group, j, e))

    sums = reduce((*rows, width), keys, weighted, name=_unused("attention_values"))

    def mean(*at: Expr) -> Expr:  # A row's maximum adds 1 to its total, unless all of it is masked.
        return read(sums, *at) / tirx.Max(real(1), read(total, *at[:3], 0))

    return compute((*rows, width), mean, _unused("attention"))


def _sizes(
    q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]
) -> tuple[tuple[int, ...], int, int, int, int]:
    """The shape of the rows, the keys, both head sizes, and how many heads share their keys."""
    given = f"query {list(q)}, key {list(k)} and value {list(v)}"
    if not len(q) == len(k) == len(v) == 4 or (q[0], q[3]) != (k[0], k[3]) or k[:3] != v[:3]:
        raise InputError(
            f"attention takes [B, H, L, D], [B, G, S, D] and [B, G, S, E], not {given}"
        )
    if any(isinstance(size, Size) for size in (q[1], k[1], q[3], v[3])):
        raise UnsupportedError(f"attention has fixed heads and head sizes, unlike {given}")
    if q[1] % k[1]:
        raise InputError(f"the {k[1]} heads of key and value must divide the query's {q[1]}")
    return q[:3], k[2], q[3], v[3], q[1] // k[1]


def _require_parameters(name: str, function: Callable[..., Expr] | None, wanted: str) -> None:
    try:
        if function is not None:
            signature(function).bind(*wanted.split())
    except TypeError:
        raise InputError(f"attention's {name} must be a function of ({wanted})") from None


def _condition(value: Expr | bool) -> Expr:
    if isinstance(value, bool):
        return tirx.const(value)
    if "float" in type_of(value := as_expr(value)):
        raise InputError("attention's mask must give a comparison; add a bias in its score")
    return cast(value, "bool")


def _unused(name: str) -> str:
    names = (f"{name}{number or ''}" for number in count())
    return next(each for each in names if each not in current().names)
