"""Where a tensor lies, for kernels that call other kernels."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.problems.sizes import fold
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
        return Formula(f"({self} + {c_text(other)})") if other else self

    def __sub__(self, other: "Count") -> "Formula":
        return Formula(f"({self} - {c_text(other)})")

    def __rsub__(self, other: int) -> "Formula":
        return Formula(f"({c_text(other)} - {self})")

    def __mul__(self, other: "Count") -> "Formula":
        return Formula(f"({self} * {c_text(other)})")

    def __floordiv__(self, other: int) -> "Formula":
        return Formula(f"({self} / {c_text(other)})")

    def __mod__(self, other: int) -> "Formula":
        return Formula(f"({self} % {c_text(other)})")

    __radd__, __rmul__ = __add__, __mul__


Count = int | Formula


def c_text(count: Count) -> str:
    """As C. A named size is the macro SIZE_name."""
    forms = {"/": "FLOOR({}, {})", "max": "MOST({}, {})", "min": "LEAST({}, {})"}

    def apply(name: str, a: object, b: object) -> str:
        return forms.get(name, f"({{}} {name} {{}})").format(a, b)

    return str(count if isinstance(count, Formula) else fold(count, "SIZE_{0.name}".format, apply))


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
    return Formula(text) if isinstance(count, Formula) else count


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
