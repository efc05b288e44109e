"""Dynamo's symbolic sizes as run-time sizes."""

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import TypeAlias

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_symbols

from tilewright.problems import sizes
from tilewright.problems.errors import UnsupportedError

Symbol: TypeAlias = sympy.Symbol
Binding = Mapping[Symbol, int]
"""A number or a size for each symbol."""

_HIGHS = (1 << 16, 1 << 24, 1 << 30)
"""Where a range ends if Dynamo knows no bound: at the first of these that is far enough."""
_FUNCTIONS: Mapping[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": sizes.larger,
    "Min": sizes.smaller,
}


def hint(size: int | torch.SymInt) -> int:
    """A size as it was when the model was traced."""
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat) else size


def symbols_in(nodes: Iterable[torch.fx.Node]) -> list[Symbol]:
    """Those on which the nodes' shapes or numbers depend, in the order in which they appear."""
    values = (node.meta.get("val") for node in nodes)
    dims = (n for x in values for n in (x.shape if isinstance(x, torch.Tensor) else [x]))
    varying = (n for n in dims if isinstance(n, torch.SymInt | torch.SymFloat))
    return list(dict.fromkeys(s for n in varying for s in sorted(free_symbols(n), key=str)))


def holders(graph: torch.fx.Graph) -> dict[Symbol, torch.fx.Node]:
    """The argument of a graph that gives each symbol's value."""
    values = {node: node.meta.get("val") for node in graph.find_nodes(op="placeholder")}
    found = {x.node.expr: node for node, x in values.items() if isinstance(x, torch.SymInt)}
    return {symbol: node for symbol, node in found.items() if symbol.is_Symbol}


def ranged(
    traced: Mapping[Symbol, torch.SymInt], values: Binding, floor: int = 1
) -> dict[Symbol, int]:
    """Sizes for symbols that now have these values. Each range begins at `floor`, or at its value
    if that is less. Dynamo's own begin at 2 only because it traces 0 and 1 apart.

    Equal values share a size. Dynamo gives the keys and the values of each layer of a cache their
    own symbols, but attention must know that they are equally long.
    """
    by_value: dict[int, int] = {}
    for symbol, value in values.items():
        if value not in by_value and 1 <= value <= _HIGHS[-1]:
            bounds = traced[symbol].node.shape_env.var_to_range[symbol]
            low = min(value, max(floor, int(bounds.lower) if bounds.lower > 2 else 1))
            high = int(min(bounds.upper, next(high for high in _HIGHS if value <= high)))
            by_value[value] = sizes.Size(f"s{len(by_value)}", low, high)
    return {symbol: by_value.get(value, value) for symbol, value in values.items()}


def converted(size: int | torch.SymInt | torch.SymFloat, binding: Binding) -> int:
    """A traced size, with what the binding gives in place of its symbols."""

    def value(expression: sympy.Expr) -> int:
        if expression.is_Integer:
            return int(expression)
        if expression in binding:
            return binding[expression]
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return reduce(operator.mul, [value(expression.base)] * int(expression.exp))
        if combine := _FUNCTIONS.get(type(expression).__name__):
            return reduce(combine, map(value, expression.args))
        raise UnsupportedError("a number in it is no sum, product or quotient of sizes")

    return value(size.node.expr) if isinstance(size, torch.SymInt | torch.SymFloat) else size
