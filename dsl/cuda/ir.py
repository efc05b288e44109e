"""Statements of a TIRx function, as Python that runs once to write them.

A Python `for` over a `range` is therefore unrolled; `with loop(...)` is a loop on the GPU.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import tirx
from tvm.tirx.script.builder import ir as builder

from tilewright.dsl.expr import Expr

WARP = 32
WARPGROUP = 128


def type_of(value: Expr) -> str:
    return "int32" if isinstance(value, int) else str(getattr(value.ty, "dtype", "pointer"))


def cast(type: str, value: Expr) -> Expr:
    if isinstance(value, int | float):
        return tirx.const(value, type)
    return value if type_of(value) == type else value.astype(type)


def word(bits: int) -> Expr:
    return tirx.const(bits, "uint32")


def let(value: Expr) -> Expr:
    """Compute a value here, once."""
    if isinstance(value, int | tirx.Var | tirx.IntImm | tirx.FloatImm):
        return value
    return builder.Bind(value)


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    """Run the body where the condition holds. `True` stands for no condition."""
    if condition is True:
        yield
    else:
        with builder.If(condition), builder.Then():
            yield


@contextmanager
def either(condition: Expr) -> Iterator[tuple[Any, Any]]:
    """The two branches of an if, each to be entered with `with`."""
    with builder.If(condition):
        yield builder.Then(), builder.Else()


@contextmanager
def loop(start: Expr, stop: Expr, step: Expr = None, unroll: int = 1) -> Iterator[Expr]:
    with builder.serial(start, stop, step=step, unroll=unroll > 1 and unroll) as index:
        yield index


def all_of(*conditions: Expr) -> Expr:
    """The conjunction, which is `True` if every condition is."""
    real = [condition for condition in conditions if condition is not True]
    return tirx.all(*real) if real else True


def unravel(flat: Expr, sizes: Sequence[int]) -> list[Expr]:
    """The row-major index of a position. The first is not wrapped, so it shows an overrun."""
    index = []
    for size in reversed(sizes[1:]):
        index.append(flat % size if size > 1 else 0)
        flat = flat // size
    return [flat, *reversed(index)] if sizes else []


class Registers:
    """A thread's mutable values, indexed by constants."""

    def __init__(self, count: int, type: str = "float32", fill: Expr = None) -> None:
        self.type = type
        self._count = count
        self._buffer = builder.alloc_buffer((count,), type, scope="local", align=8, layout=None)
        if fill is not None:
            self.fill(fill)

    @classmethod
    def of(cls, values: Sequence[Expr]) -> "Registers":
        registers = cls(len(values), type_of(values[0]))
        for i, value in enumerate(values):
            registers[i] = value
        return registers

    def fill(self, value: Expr) -> None:
        for i in range(self._count):
            self[i] = value

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Expr]:
        return (self[i] for i in range(self._count))

    def __getitem__(self, index: int) -> Expr:
        return self._buffer[index]

    def __setitem__(self, index: int, value: Expr) -> None:
        builder.buffer_store(self._buffer, cast(self.type, value), [index])
