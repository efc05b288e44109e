"""DPAS, the instruction of Intel's matrix units: cl_intel_subgroup_matrix_multiply_accumulate."""

from collections.abc import Iterator, Sequence

from tvm.tirx.script.builder import ir as builder

from tilewright.dsl.expr import Expr, cast, type_of, vector_type
from tilewright.dsl.gpu.statements import bind
from tilewright.dsl.opencl.builtins import bits_as, result, value, vector
from tilewright.problems.dtypes import DType
from tilewright.targets.opencl import hardware


class Sums:
    """One instruction's sums, which start at zero. A lane has the 8 rows of its column."""

    def __init__(self, type: str) -> None:
        self.type, self._vector = type, vector_type(type, Dpas.m)
        self._held = builder.alloc_buffer((1,), self._vector, scope="local", layout=None)
        self.assign([0] * Dpas.m)

    def __iter__(self) -> Iterator[Expr]:
        return (bind(value(self.type, "tw_element", self._held[0], i)) for i in range(Dpas.m))

    def assign(self, rows: Sequence[Expr]) -> None:
        """Set each row."""
        builder.buffer_store(self._held, vector([cast(x, self.type) for x in rows]), [0])

    def _update(self, function: str, a: Expr, b: Expr) -> None:
        builder.buffer_store(self._held, result(self._vector, function, a, b, self._held[0]), [0])


class Dpas(hardware.Dpas):
    """`sums[m, n] += a[m, k] . b[k, n]`, by a sub-group of `n` lanes, all of which must take part.

    `m` is 8, and `k` is 32 bytes. A fragment of A or B is what one instruction takes of it.
    """

    @property
    def sum_type(self) -> str:
        """Of the instruction's own sums."""
        return "int32" if self.a.is_integer else "float32"

    def sums(self, type: str | None = None) -> Sums:
        """New ones, by default of the `sum_type`."""
        return Sums(type or self.sum_type)

    def fragment(self, words: Sequence[Expr]) -> Expr:
        """Of B, from a lane's column, as `grid.pack` gives it."""
        return bind(vector(words))

    def multiply(self, sums: Sums, a: Expr, b: Expr) -> None:
        """Add the product of two fragments."""
        a, b = (
            bits_as(type_of(x).removeprefix("" if type is DType.U8 else "u"), x)
            for x, type in ((a, self.a), (b, self.b))
        )
        types = f"{self.TYPES[self.a]}_{self.TYPES[self.b]}"
        sums._update(f"intel_sub_group_{types}_matrix_mad_k{self.k}", a, b)
