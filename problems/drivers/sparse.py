"""Matmul with one operand in CSR or COO form."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from tilewright.problems import values
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import ConflictError, InputError, UnsupportedError
from tilewright.problems.primitive import Primitive
from tilewright.problems.problem import Problem
from tilewright.problems.tensor import TensorSpec

_FORM = "SRC:WEI:DST, with one of them csr+SPARSITY or coo+SPARSITY"


class Encoding(NamedTuple):
    operand: str
    form: str
    sparsity: float

    def __str__(self) -> str:
        entry = f"{self.form}+{self.sparsity!r}"
        return f"{entry}::" if self.operand == "src" else f":{entry}:"


def read_encoding(text: str) -> Encoding | None:
    """oneDNN's `packed` weights are given dense, and packed as all constant weights are."""
    found = []
    for operand, entry in zip(("src", "wei", "dst"), values.fields(text, 3, _FORM), strict=True):
        form, _, share = entry.partition("+")
        if entry and values.word(form, ("csr", "coo", "packed", "undef")) in ("csr", "coo"):
            if not 0 <= values.real(share or "0.9") <= 1:
                raise InputError(f"a sparsity is from 0 to 1, not {share}")
            found.append(Encoding(operand, form.lower(), float(share or "0.9")))
    if len(found) > 1 or (found and found[0].operand == "dst"):
        raise ConflictError("only src or wei may be sparse")
    return found[0] if found else None


@dataclass(frozen=True)
class Sparse(Problem):
    """The `dense` problem, with one operand given as its entries, in the order of their rows.

    Those are `<operand>_data` and `_indices` with `_indptr`, or `_data`, `_row` and `_col`. There
    are `_count` of them in each call: the sparsity says only how many are tuned for.
    """

    driver = "sparse"

    dense: Primitive
    encoding: Encoding

    @staticmethod
    def of(dense: Primitive, encoding: Encoding) -> "Sparse":
        tensors = {**dense.inputs, **dense.outputs}
        if len(dense.dst.shape) != 2:
            raise ConflictError("sparse matmul has no batch dimensions")
        if extra := [n for n in tensors if n.startswith(("src_", "wei_"))]:
            raise UnsupportedError(f"sparse matmul takes no {extra[0]}")
        if any(s.layout.blocks or not s.span or s.type.bits in (4, 64) for s in tensors.values()):
            raise UnsupportedError("sparse matmul needs plain tensors of 8 to 32 bits, not empty")
        return Sparse(dense, encoding, attributes=dense.attributes, name=dense.name)

    @property
    def matrix(self) -> TensorSpec:
        return self.dense.inputs[self.encoding.operand]

    @property
    def count(self) -> int:
        return max(1, round(prod(self.matrix.shape) * (1 - self.encoding.sparsity)))

    @cached_property
    def entries(self) -> dict[str, TensorSpec]:
        """The arguments that have an element for each entry."""
        indices = ("indices",) if self.encoding.form == "csr" else ("row", "col")
        types = {"data": self.matrix.type, **dict.fromkeys(indices, DType.S32)}
        operand = self.encoding.operand
        return {f"{operand}_{n}": TensorSpec.plain((self.count,), t) for n, t in types.items()}

    @cached_property
    def inputs(self) -> Mapping[str, TensorSpec]:
        operand, inputs = self.encoding.operand, dict(self.entries)
        if self.encoding.form == "csr":
            inputs[f"{operand}_indptr"] = TensorSpec.plain((self.matrix.shape[0] + 1,), DType.S32)
        inputs[f"{operand}_count"] = TensorSpec.plain((1,), DType.S32)
        return inputs | {name: spec for name, spec in self.dense.inputs.items() if name != operand}

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return self.dense.outputs

    @property
    def constants(self) -> tuple[str, ...]:
        return tuple(name for name in self.dense.constants if name in self.inputs)

    @property
    def operations(self) -> int:
        return 2 * self.count * self.dense.dst.shape[self.encoding.operand == "src"]

    @cached_property
    def text(self) -> str:
        return self.dense.text_with({"encoding": str(self.encoding)})

    @cached_property
    def key(self) -> str:
        return Sparse(self.dense.canonical(), self.encoding).text
