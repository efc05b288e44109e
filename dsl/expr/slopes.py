"""The chain rule within one expression: its derivative by each element that it reads."""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import tvm_ffi
from tvm import ir, te, tirx

from tilewright.dsl.expr import (
    Expr,
    Tensor,
    as_read,
    called,
    guarded,
    is_call,
    reads_in,
    substitute,
    type_of,
)
from tilewright.problems.errors import UnsupportedError

_OF_FUNCTIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "exp": lambda x, y: y,
    "log": lambda x, y: _like(x, 1) / x,
    "log1p": lambda x, y: _like(x, 1) / (x + _like(x, 1)),
    "sqrt": lambda x, y: _like(x, 0.5) / y,
    "tanh": lambda x, y: (_like(x, 1) - y) * (_like(x, 1) + y),
    "erf": lambda x, y: tirx.exp(-x * x) * _like(x, 2 / math.sqrt(math.pi)),
    "fabs": lambda x, y: _compared(x, _like(x, 0), 1, 0, -1),
    "sin": lambda x, y: tirx.cos(x),
    "cos": lambda x, y: -tirx.sin(x),
}
"""Each derivative at x, where the function's value is y."""
_STEPS = ("floor", "ceil", "nearbyint", "round", "trunc")


@dataclass(frozen=True)
class Slope:
    """The derivative by `tensor[at]`: the product of the `factors` where the `guards` hold, which
    are tested in order, and otherwise 0."""

    tensor: Tensor
    at: list[Expr]
    factors: tuple[Expr, ...]
    guards: tuple[Expr, ...]

    def times(self, value: Expr) -> Expr:
        return under(self.guards, reduce(tirx.Mul, self.factors, value))


def under(guards: Sequence[Expr], value: Expr) -> Expr:
    """A value that is 0, and is not computed, unless each guard in turn holds."""
    return reduce(lambda inner, guard: guarded(guard, inner), reversed(guards), value)


def choice_in(node: Expr) -> list[Expr]:
    """The test and the two sides, if it is a choice."""
    if isinstance(node, tirx.Select):
        return [node.condition, node.true_value, node.false_value]
    return list(node.args) if is_call(node, "if_then_else") else []


def unnamed(value: Expr) -> Expr:
    """With the value of each `let` in place of its name."""

    def expanded(let: tirx.Let, mutator: tvm_ffi.StructuralMutator) -> Expr:
        return substitute(mutator.mutate(let.body), {let.var: mutator.mutate(let.value)})

    rules = [(te.Tensor, lambda tensor, _: tensor), (tirx.Let, expanded)]
    return tvm_ffi.structural_mutate(value, rules)


def slopes(value: Expr, moving: Container[Tensor]) -> list[Slope]:
    """One for each distinct read of the `moving` tensors."""
    merged: list[Slope] = []
    for new in _slopes(unnamed(value), moving, (), ()):
        for position, old in enumerate(merged):
            places = [*old.at, *old.guards], [*new.at, *new.guards]
            if old.tensor == new.tensor and tvm_ffi.structural_equal(*places):
                both = (reduce(tirx.Mul, each.factors, _like(value, 1)) for each in (old, new))
                merged[position] = Slope(old.tensor, old.at, (tirx.Add(*both),), old.guards)
                break
        else:
            merged.append(new)
    return merged


def _slopes(
    node: Expr, moving: Container[Tensor], factors: tuple[Expr, ...], guards: tuple[Expr, ...]
) -> Iterator[Slope]:
    if "float" not in type_of(node) or not any(tensor in moving for tensor, _ in reads_in(node)):
        return
    if found := as_read(node):
        yield from [Slope(*found, factors, guards)] * (found[0] in moving)
    elif choice := choice_in(node):
        test, *sides = choice
        for guard, side in zip((test, tirx.Not(test)), sides, strict=True):
            yield from _slopes(side, moving, factors, (*guards, guard))
    else:
        for operand, *more in _partials(node):
            yield from _slopes(operand, moving, (*factors, *more), guards)


def _partials(node: Expr) -> list[tuple[Expr, ...]]:
    """Each operand, and then the factors of the derivative by it."""
    match node:
        case tirx.Cast():
            return [(node.value,)]
        case tirx.Add():
            return [(node.a,), (node.b,)]
        case tirx.Sub():
            return [(node.a,), (node.b, _like(node, -1))]
        case tirx.Mul():
            return [(node.a, node.b), (node.b, node.a)]
        case tirx.Div():
            return [(node.a, _like(node, 1) / node.b), (node.b, node, _like(node, -1) / node.b)]
        case tirx.Min() | tirx.Max():
            wins = (1, 0.5, 0) if isinstance(node, tirx.Max) else (0, 0.5, 1)
            return [(a, _compared(a, b, *wins)) for a, b in ((node.a, node.b), (node.b, node.a))]
        case ir.Call() if called(node) in _STEPS:
            return []
        case ir.Call() if derivative := _OF_FUNCTIONS.get(called(node) or ""):
            return [(node.args[0], derivative(node.args[0], node))]
    raise UnsupportedError(f"{called(node) or type(node).__name__} has no known derivative")


def _like(x: Expr, number: float) -> Expr:
    return tirx.const(float(number), type_of(x))


def _compared(a: Expr, b: Expr, above: float, tied: float, below: float) -> Expr:
    otherwise = tirx.Select(a < b, _like(a, below), _like(a, tied))
    return tirx.Select(a > b, _like(a, above), otherwise)
