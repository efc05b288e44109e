"""How much of a parallel region each thread does, counted from its lowered loops.

Every loop's variable is an array along an axis of its own, so a bound or a test is worked out for
all steps at once, and a loop on which none depends costs one multiplication.
"""

import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from tvm import ir, tirx

from tilewright.dsl.cpu.edges import LANES
from tilewright.dsl.cpu.lowering import trimmed
from tilewright.dsl.cpu.memory import Memory
from tilewright.dsl.cpu.plan import Plan
from tilewright.dsl.cpu.regions import Loop
from tilewright.dsl.cpu.storage import Storage
from tilewright.dsl.expr import INDEX, Expr, Stmt, Var, find, is_call, type_of, variable
from tilewright.targets.target import Target

Counts: TypeAlias = NDArray[np.float64]
_Names: TypeAlias = Mapping[Var, Callable[[], Any]]

_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "Mod": np.fmod,
    "Min": np.minimum,
    "Max": np.maximum,
    "And": np.logical_and,
    "Or": np.logical_or,
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "Div": lambda a, b: (a - np.fmod(a, b)) // b,
}
_ARITHMETIC = (ir.Call, tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Min, tirx.Max)


class _DataError(Exception):
    """A bound or a test depends on what a tensor holds."""


class RegionWork:
    """Work is in vector operations: a statement counts its arithmetic, and at least one.

    A masked vector counts as a whole one. A loop whose length is data counts as one step, and a
    test of data as true.
    """

    def __init__(self, region: Plan | Loop, memory: Memory, target: Target) -> None:
        self._part, self._parts, self._lanes = variable("part"), variable("parts"), target.lanes
        self._body, tasks = trimmed(region, Storage(memory), self._part, self._parts)
        self.threads = min(region.threads, tasks or region.threads)

    def of(self, parts: int) -> Counts:
        """That of each of so many threads."""
        names = {self._part: lambda: np.arange(parts), self._parts: lambda: parts}
        with np.errstate(divide="ignore"):  # in steps that are not taken
            return np.full(parts, self._work(self._body, names, 1), float)

    def _work(self, node: Stmt | None, names: _Names, depth: int) -> Any:
        """An array with an axis for each enclosing loop that matters, the outermost last."""
        if isinstance(node, tirx.SeqStmt):
            total = 0
            for each in node.seq:
                if isinstance(each, tirx.Bind):
                    names = _bound(names, each.var, each.value)
                total = total + self._work(each, names, depth)
            return total
        if isinstance(node, tirx.For):
            return self._loop(node, names, depth)
        if isinstance(node, tirx.IfThenElse):
            cases = (self._work(case, names, depth) for case in (node.then_case, node.else_case))
            return np.where(_known(node.condition, names), *cases)
        if isinstance(node, tirx.BufferStore):
            return max(1, sum(type_of(each) != INDEX for each in find(node.value, _ARITHMETIC)))
        if isinstance(node, tirx.Evaluate):
            return int(isinstance(node.value, ir.Call))
        return (
            self._work(node.body, names, depth) if node is not None and hasattr(node, "body") else 0
        )

    def _loop(self, loop: tirx.For, names: _Names, depth: int) -> Any:
        step, registers = 1, 1
        if loop.kind == tirx.ForKind.VECTORIZED:
            step = int(loop.annotations.get(LANES, self._lanes))
            registers = max(1, step // self._lanes)
        count = np.maximum(-(-_known(loop.extent, names) // step), 0)
        steps = np.arange(np.max(count)).reshape(-1, *[1] * depth)
        inside = {**names, loop.loop_var: lambda: _value(loop.min, names) + steps * step}
        each = registers * self._work(loop.body, inside, depth + 1)
        return (each * (steps < count)).sum(0) if np.ndim(each) > depth else each * count * 1.0


def _bound(names: _Names, var: Var, value: Expr) -> _Names:
    return {**names, var: cache(lambda: _value(value, names))}


def _known(node: Expr, names: _Names) -> Any:
    try:
        return _value(node, names)
    except _DataError:
        return 1


def _value(node: Expr, names: _Names) -> Any:
    if isinstance(node, tirx.IntImm):
        return int(node.value)
    if isinstance(node, tirx.Var) and node in names:
        return names[node]()
    if apply := _BINARY.get(type(node).__name__):
        return apply(*(_value(getattr(node, side), names) for side in "ab"))
    if isinstance(node, tirx.Cast):
        return _value(node.value, names)
    if isinstance(node, tirx.Not):
        return np.logical_not(_value(node.a, names))
    if isinstance(node, tirx.Let):
        return _value(node.body, _bound(names, node.var, node.value))
    if isinstance(node, tirx.Select):
        choice = node.condition, node.true_value, node.false_value
        return np.where(*(_value(each, names) for each in choice))
    if isinstance(node, ir.Call) and is_call(node, "if_then_else"):
        return np.where(*(_value(each, names) for each in node.args))
    raise _DataError
