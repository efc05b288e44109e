"""Recognising the activations, norms and attention that an exporter has spelled out."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from math import isclose, pi, prod, sqrt

from tilewright.frontends.graph.layers import Layers
from tilewright.frontends.graph.rewriting import rewritten
from tilewright.frontends.graph.spelled_attention import attention_at, swapped_back
from tilewright.frontends.graph.tensor import (
    Tensor,
    algorithm,
    bare,
    made,
    ranked,
    reshaped,
    scaling,
    stored_as,
)

_Polynomial = Mapping[tuple[int, ...], float]
"""The coefficient of each product of tensors, which are given by their numbers, in order."""
_REACH = 5
_TANH_GELU = {1: sqrt(2 / pi), 3: 0.044715 * sqrt(2 / pi)}
_TOLERANCE = 3e-7
"""How far a constant may be from the formula's: a few roundings of f32."""


def recognised(g: Layers, results: Sequence[Tensor]) -> list[Tensor]:
    def rule(_: Tensor, x: Tensor) -> Tensor | None:
        if x.op == "matmul":
            return attention_at(g, x)
        if x.op == "reshape":
            return swapped_back(g, x)
        found = _activation(g, x) or _norm(x) if algorithm(x) in ("mul", "div", "linear") else None
        return found and reshaped(stored_as(found, x.type), x.shape)

    # What a rule makes can be alike too, such as each layer's mask.
    return rewritten(rewritten(results, rule), lambda *_: None)


# ---- Activations ----


def _activation(g: Layers, y: Tensor) -> Tensor | None:
    """A multiple of `x * (1 + gate)` or `x * gate`, however it is associated."""
    if (scaled := scaling(y)) and algorithm(inner := bare(scaled[0])) == "linear":
        doubled = scaling(inner)
        is_gelu = doubled and algorithm(bare(doubled[0])).startswith("gelu")
        return doubled[0] if doubled and is_gelu and doubled[1] * scaled[1] == 1 else None
    for gate in _near(y, 3) if y.op == "binary" else ():
        if (kind := algorithm(gate)) not in ("erf", "tanh", "logistic", "hardsigmoid"):
            continue
        for x in _near(bare(gate.src), _REACH):
            outer = _polynomial(y, (x, gate))
            factor = outer.get(gated := tuple(sorted((x.number, gate.number))))
            inner_ = _polynomial(gate.src, (x,))
            if not factor or any(set(product) != {x.number} for product in inner_):
                continue
            argument = {len(product): c for product, c in inner_.items()}
            if kind in ("erf", "tanh") and outer == {gated: factor, (x.number,): factor}:
                wanted = _TANH_GELU if kind == "tanh" else {1: sqrt(0.5)}
                if _are_close(argument, wanted):
                    return _times(g, g.eltwise(f"gelu_{kind}", x), 2 * factor)
            elif kind == "logistic" and len(outer) == 1 and argument.keys() == {1}:
                return _times(g, g.eltwise("swish", x, argument[1]), factor)
            elif kind == "hardsigmoid" and len(outer) == 1 and argument == {1: 1}:
                op = gate.options["post_op"]
                return _times(g, g.eltwise("hardswish", x, op.alpha, op.beta), factor)
    return None


def _times(g: Layers, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else g.eltwise("linear", x, factor)


def _are_close(a: Mapping[int, float], b: Mapping[int, float]) -> bool:
    return a.keys() == b.keys() and all(isclose(a[n], b[n], rel_tol=_TOLERANCE) for n in a)


def _is_arithmetic(x: Tensor) -> bool:
    """Whether it is a polynomial of its sources, none of which is broadcast."""
    if algorithm(x) == "pow":
        return x.options["post_op"].beta in (2, 3)
    whole = all(prod(source.shape) == prod(x.shape) for source in x.sources.values())
    return whole and algorithm(x) in ("add", "sub", "mul", "linear", "divide", "square")


def _near(x: Tensor, depth: int) -> Iterator[Tensor]:
    """It, and what it is a polynomial of."""
    yield x
    for source in x.sources.values() if depth and _is_arithmetic(x) else ():
        yield from _near(bare(source), depth - 1)


def _polynomial(x: Tensor, leaves: Collection[Tensor], depth: int = _REACH) -> _Polynomial:
    if (x := bare(x)) in leaves or not depth or not _is_arithmetic(x):
        return {(x.number,): 1}
    a, *others = (_polynomial(source, leaves, depth - 1) for source in x.sources.values())
    op = x.options.get("post_op")
    match algorithm(x):
        case "add" | "sub" as alg:
            return _sum(a, _product(others[0], {(): 1 if alg == "add" else -1}))
        case "mul":
            return _product(a, others[0])
        case "square":
            return _product(a, a)
    assert op is not None
    if op.alg == "pow":
        return _product({(): op.alpha}, *[a] * int(op.beta))
    return _sum(_product(a, {(): op.alpha if op.alg == "linear" else 1 / op.alpha}), {(): op.beta})


def _sum(a: _Polynomial, b: _Polynomial) -> _Polynomial:
    return {key: c for key in {*a, *b} if (c := a.get(key, 0) + b.get(key, 0))}


def _product(*factors: _Polynomial) -> _Polynomial:
    found: dict[tuple[int, ...], float] = {}
    for picked in itertools.product(*(factor.items() for factor in factors)):
        key = tuple(sorted(number for product, _ in picked for number in product))
        found[key] = found.get(key, 0) + prod(c for _, c in picked)
    return found


# ---- Norms ----


def _norm(y: Tensor) -> Tensor | None:
    """`x / sqrt(mean(x^2) + eps)` over the last dimension, where x may be `src - mean(src)`."""
    if y.op != "binary":
        return None
    pairs = list(itertools.permutations(y.sources.values()))[: 1 + (algorithm(y) == "mul")]
    for x, other in pairs:
        shifted, exponent = _as_power(other)
        if exponent != (-0.5 if algorithm(y) == "mul" else 0.5) or algorithm(shifted) != "linear":
            continue
        op, squares = shifted.options["post_op"], _averaged(shifted.src, x, other)
        if not squares or op.alpha != 1 or op.beta < 0 or x.shape != y.shape:
            continue
        if _polynomial(squares, [x := bare(x)]) != {(x.number, x.number): 1}:
            continue
        src, flags = x, "M"
        if algorithm(x) == "sub":
            whole, mean = x.sources.values()
            if x.shape[-1] == y.shape[-1] and (of := _averaged(mean, whole, mean)):
                src, flags = (whole, "") if bare(of) is bare(whole) else (src, flags)
        src = (
            bare(src).src if bare(src).op == "cast" and not bare(src).options.get("rounds") else src
        )
        rows = ranked(reshaped(src, y.shape), 2)
        return made("lnorm", rows.shape, y.type, {"src": rows}, flags=flags, eps=op.beta)
    return None


def _as_power(x: Tensor) -> tuple[Tensor, float]:
    """What it is a power of, by square roots and reciprocals, and the exponent."""
    exponent, x = 1.0, bare(x)
    while algorithm(x) == "sqrt" or (algorithm(x) == "pow" and x.options["post_op"].alpha == 1):
        exponent *= 0.5 if algorithm(x) == "sqrt" else x.options["post_op"].beta
        if abs(exponent) > 1:
            break
        x = bare(x.src)
    return x, exponent


def _averaged(mean: Tensor, x: Tensor, spread: Tensor) -> Tensor | None:
    """What a mean is of, if that has rows like those of x, over each of which it is `spread`."""
    mean = bare(mean)
    if mean.op != "reduction" or algorithm(mean) != "mean" or spread.shape != (*x.shape[:-1], 1):
        return None
    is_last = mean.shape == (*mean.src.shape[:-1], 1) and mean.src.shape[-1] == x.shape[-1]
    return mean.src if is_last else None
