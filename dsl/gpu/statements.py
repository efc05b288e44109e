"""Statements of a TIRx function, as Python that runs once to write them.

A Python `for` over a `range` is therefore unrolled; `with loop(...)` is a loop on the GPU.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx
from tvm.tirx.script.builder import ir as builder

from tilewright.dsl.expr import INDEX, Expr, cast, type_of
from tilewright.problems.sizes import Size


def word(bits: int) -> Expr:
    """A constant of 32 unsigned bits, to mask or shift the words that hold packed elements."""
    return tirx.const(bits, "uint32")


def as_operand(value: Expr) -> Expr:
    """A size as an expression, and anything else as it is."""
    return Size.as_index(value) if isinstance(value, Size) else value


def bind(value: Expr) -> Expr:
    """Compute a value at this point of the thread's code, once, and return its name.

    An expression that is not bound is computed again wherever it is used.
    """
    if isinstance(value, int | Size | tirx.Var | tirx.IntImm | tirx.FloatImm):
        return value
    return builder.Bind(value)


@contextmanager
def when(condition: Expr | None) -> Iterator[None]:
    """Run the body of the `with` only where the condition holds. None always holds.

    with when(i < n): ...        ->  if (i < n) { ... }
    """
    if condition is None:
        yield
    else:
        with builder.If(condition), builder.Then():
            yield


@contextmanager
def loop(start: Expr, stop: Expr, step: Expr = None, unroll: int = 1) -> Iterator[Expr]:
    """A loop on the GPU, which is unrolled `unroll` times. Python's `for` is unrolled in full.

    with loop(0, n) as i: ...    ->  for (int i = 0; i < n; ++i) { ... }
    """
    start, stop, step = map(as_operand, (start, stop, step))
    if len({type_of(x) for x in (start, stop, step) if hasattr(x, "ty")}) > 1:
        start, stop, step = (x if x is None else cast(x, INDEX) for x in (start, stop, step))
    with builder.serial(start, stop, step=step, unroll=unroll > 1 and unroll) as index:
        yield index


def select(condition: Expr, value: Expr, otherwise: Expr) -> Expr:
    """One of two values, without a branch: both are computed."""
    return tirx.Select(condition, value, otherwise)


def least(a: Expr, b: Expr) -> Expr:
    """The smaller of two integers or floats, in their own type, as C's `min` gives it."""
    return tirx.min(a, b)


def greatest(a: Expr, b: Expr) -> Expr:
    """The larger of two integers or floats, in their own type, as C's `max` gives it."""
    return tirx.max(a, b)


class Registers:
    """An array of `count` values in each thread's registers. Index it with Python integers.

    acc = Registers(4, fill=0)   ->  float acc[4] = {0, 0, 0, 0};
    acc[1] += x                  ->  acc[1] += x;
    """

    def __init__(self, count: int, type: str = "float32", fill: Expr = None) -> None:
        self.type = type
        self._count = count
        self._buffer = builder.alloc_buffer((count,), type, scope="local", align=8, layout=None)
        if fill is not None:
            self.fill(fill)

    @classmethod
    def of(cls, values: Sequence[Expr]) -> "Registers":
        """New registers that hold these values."""
        registers = cls(len(values), type_of(values[0]))
        for i, value in enumerate(values):
            registers[i] = value
        return registers

    def fill(self, value: Expr) -> None:
        """Set every register to the value."""
        for i in range(self._count):
            self[i] = value

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Expr]:
        return (self[i] for i in range(self._count))

    def __getitem__(self, index: int) -> Expr:
        return self._buffer[index]

    def __setitem__(self, index: int, value: Expr) -> None:
        builder.buffer_store(self._buffer, cast(value, self.type), [index])
