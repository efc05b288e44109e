"""Where a tensor lies, for kernels that call other kernels."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.problems.tensor import TensorSpec

SHARED, PER_THREAD, PACKED = "shared scratch", "own scratch", "packed"
"""The bases that are not arguments: memory for one call, for one thread, and between calls."""

ALIGNMENT = 256


@dataclass(frozen=True)
class Formula:
    """An integer that is known only during a call, as C."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __add__(self, other: "Count") -> "Formula":
        return Formula(f"({self} + {other})") if other else self

    def __sub__(self, other: "Count") -> "Formula":
        return Formula(f"({self} - {other})")

    def __rsub__(self, other: int) -> "Formula":
        return Formula(f"({other} - {self})")

    def __mul__(self, other: "Count") -> "Formula":
        return Formula(f"({self} * {other})")

    def __floordiv__(self, other: int) -> "Formula":
        return Formula(f"({self} / {other})")

    def __mod__(self, other: int) -> "Formula":
        return Formula(f"({self} % {other})")

    __radd__, __rmul__ = __add__, __mul__


Count = int | Formula


@dataclass(frozen=True)
class At:
    """So many bytes into an argument, or into one of the other bases."""

    base: str
    offset: Count = 0

    def __add__(self, size: Count) -> "At":
        return At(self.base, self.offset + size)

    def element(self, spec: TensorSpec, *index: Count) -> "At":
        """Where part of the tensor that lies here begins. Indices left out are 0."""
        steps = (i * stride for i, stride in zip(index, spec.layout.strides, strict=False))
        return self + sum(steps) * spec.type.bits // 8


def substituted(count: Count, values: Mapping[Formula, int]) -> Count:
    text = str(count)
    for counter, value in values.items():
        text = text.replace(counter.text, f"(int64_t){value}")
    return count if isinstance(count, int) else Formula(text)


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
