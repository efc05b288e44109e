"""How often each statement of a lowered program runs, and how its addresses move.

Loop variables are arrays. In the *samples*, each row is one thread at one step of every loop, and
stands for all the steps of those loops, so ragged edges and guards are counted without running
them. In the *probe*, each row moves one loop of the nest and holds the others at their first step.
"""

import operator
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
from tvm import ir, tirx

from tilewright.dsl.expr import Expr, Stmt, called, is_call
from tilewright.tuner.model.correction import Array

A = TypeVar("A")

DEPTH, PROBED = 16, 64
"""The loops of a nest that the probe tells apart, and the steps that it takes of each."""

_UNKNOWN_TRIPS = 16
_SPREADS = np.sqrt([2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53])
"""Multiples of these, less their whole parts, fill a cube evenly."""

_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.floordiv,
    "FloorDiv": operator.floordiv, "Mod": operator.mod, "FloorMod": operator.mod,
    "Min": np.minimum, "Max": np.maximum, "And": np.logical_and, "Or": np.logical_or,
    "EQ": operator.eq, "NE": operator.ne, "LT": operator.lt, "LE": operator.le,
    "GT": operator.gt, "GE": operator.ge, "LShift": operator.lshift, "RShift": operator.rshift,
    "BitwiseAnd": operator.and_, "BitwiseOr": operator.or_, "BitwiseXor": operator.xor,
}  # fmt: skip
_OPERANDS = dict.fromkeys(_BINARY, ("a", "b")) | {
    "Cast": ("value",), "Broadcast": ("value",), "Not": ("a",), "BitwiseNot": ("a",),
    "Select": ("condition", "true_value", "false_value"),
}  # fmt: skip


class Values:
    """Integer expressions as arrays. What depends on data is `unknown`, or else a `LookupError`.

    A vector's value is that of its first lane, and a register's is known only if it was `set`.
    """

    def __init__(self, unknown: int | None = None) -> None:
        self._unknown = unknown
        self._named: dict[int, Any] = {}

    def set(self, name: Expr, value: Expr | Array | int) -> None:
        """An expression is worked out only once it is needed."""
        self._named[hash(name)] = value

    def __call__(self, node: Any) -> Any:
        kind = type(node).__name__
        if kind == "IntImm":
            return node.value
        if apply := _BINARY.get(kind):
            return apply(self(node.a), self(node.b))
        if isinstance(node, tirx.Var | ir.TensorLoad):
            key = hash(node.source if isinstance(node, ir.TensorLoad) else node)
            if isinstance(value := self._named.get(key), Expr):
                value = self._named[key] = self(value)
            if value is not None:
                return value
        elif kind in ("Cast", "Broadcast", "Ramp"):
            return self(node.base if kind == "Ramp" else node.value) * 1
        elif kind == "Not":
            return np.logical_not(self(node.a))
        elif kind == "Let":
            self.set(node.var, node.value)
            return self(node.body)
        elif kind == "Select":
            return np.where(*(self(getattr(node, name)) for name in _OPERANDS[kind]))
        elif called(node) == "if_then_else":
            return np.where(*map(self, node.args))
        return self.otherwise(node)

    def otherwise(self, node: Expr) -> Any:
        if self._unknown is None:
            raise LookupError
        return self._unknown


@dataclass(frozen=True, eq=False)
class Loop:
    trips: float
    """On average, when it takes any."""
    entries: float
    """How often a thread does so."""
    unrolled: bool


@dataclass(eq=False)
class Block(Generic[A]):
    """Statements that run together in `loops`, the outermost first: `runs` times in each sample."""

    loops: tuple[Loop, ...]
    runs: Array
    counts: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    accesses: list[A] = field(default_factory=list)


class Walker(ABC, Generic[A]):
    """Finds the `blocks` of a program. A back end says what their expressions cost.

    `sequence` numbers the samples that stand for the same thread, in a column.
    """

    def __init__(self, sequence: Array, samples: Values, probe: Values) -> None:
        self.samples, self.probe = samples, probe
        self.blocks: list[Block[A]] = []
        self._sequence = sequence

    def walk(self, body: Stmt) -> None:
        with np.errstate(divide="ignore"):  # in steps that are not taken
            self._enter(body, (), np.ones(self._sequence.shape))

    @abstractmethod
    def load(self, node: ir.TensorLoad, block: Block[A]) -> None: ...

    @abstractmethod
    def store(self, node: tirx.BufferStore, block: Block[A]) -> None: ...

    @abstractmethod
    def call(self, node: ir.Call, block: Block[A]) -> None: ...

    @abstractmethod
    def operation(self, kind: str, node: Expr, block: Block[A]) -> None:
        """Count a node, but not its operands. `kind` is the name of its class."""

    def bind(self, name: tirx.Var, value: Expr, block: Block[A]) -> None:
        self.samples.set(name, value)
        self.probe.set(name, value)
        self.compute(value, block)

    def compute(self, node: Any, block: Block[A]) -> None:
        kind = type(node).__name__
        if kind == "TensorLoad":
            self.load(node, block)
        elif kind == "Call":
            self.call(node, block)
        elif kind == "Let":
            self.bind(node.var, node.value, block)
            self.compute(node.body, block)
        elif not kind.endswith("Imm"):
            operands = [getattr(node, name) for name in _OPERANDS.get(kind, ())]
            is_fused = kind in ("Add", "Sub") and any(type(x) is tirx.Mul for x in operands)
            for operand in node.vectors if kind == "Shuffle" else operands:
                self.compute(operand, block)
            if not is_fused:
                self.operation(kind, node, block)

    def _enter(self, body: Stmt | None, loops: tuple[Loop, ...], runs: Array) -> None:
        if body is not None and runs.any():
            self.blocks.append(block := Block[A](loops, runs))
            self._visit(body, block)

    def _visit(self, node: Stmt, block: Block[A]) -> None:
        if isinstance(node, tirx.SeqStmt):
            for each in node.seq:
                self._visit(each, block)
        elif isinstance(node, tirx.Bind):
            self.bind(node.var, node.value, block)
        elif isinstance(node, tirx.BufferStore):
            self.store(node, block)
        elif isinstance(node, tirx.Evaluate):
            self.compute(node.value, block)
        elif isinstance(node, tirx.For):
            self._loop(node, block)
        elif isinstance(node, tirx.IfThenElse):
            taken = self._known(node.condition, 1 if node.else_case is None else 0.5) * 1.0
            block.counts["branch"] += bool(np.ptp(taken)) and not _is_unrolled(block)
            self._enter(node.then_case, block.loops, block.runs * taken)
            self._enter(node.else_case, block.loops, block.runs * (1 - taken))
        elif hasattr(node, "body"):
            self._visit(node.body, block)

    def _loop(self, node: tirx.For, block: Block[A]) -> None:
        depth = len(block.loops) % DEPTH
        step = getattr(node, "step", None)
        step = 1 if step is None else np.maximum(self._known(step, 1), 1)
        trips = np.maximum(-(-self._known(node.extent, _UNKNOWN_TRIPS) // step), 0)
        runs = block.runs * trips
        places = (self._sequence * _SPREADS[depth] + 0.5) % 1 * trips
        self.samples.set(node.loop_var, self._known(node.min, 0) + places.astype(int) * step)
        moves = np.zeros((DEPTH, PROBED), int)
        moves[depth] = np.arange(PROBED) * np.max(step)
        self.probe.set(node.loop_var, self.probe(node.min) + moves)
        if runs.any():
            entries = float((block.runs * (trips > 0)).mean())
            mean = float(runs.mean() / entries)
            unrolled = node.kind == tirx.ForKind.UNROLLED or (_is_unrolled(block) and mean < 2)
            self._enter(node.body, (*block.loops, Loop(mean, entries, unrolled)), runs)

    def _known(self, node: Expr, otherwise: float) -> Any:
        try:
            return self.samples(node)
        except LookupError:
            return otherwise


def _is_unrolled(block: Block[Any]) -> bool:
    return bool(block.loops) and block.loops[-1].unrolled


def addressed(operands: Iterable[Expr]) -> list[Expr]:
    """Those of a call's operands that are passed by their address."""
    return [each.args[0] for each in operands if is_call(each, "address_of")]


def slowest(*times: Any, overlap: float = 3) -> Any:
    """The time of things that run side by side, but hinder each other when they are about even."""
    return sum(time**overlap for time in times) ** (1 / overlap)
