"""A graph's tensors. Each knows the operation that makes it, and nothing of layouts."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError
from tilewright.problems.sizes import ranges_in
from tilewright.problems.tensor import Shape

VIEWS = ("reshape", "permute", "slice")

_numbers = itertools.count()


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """`sources` are named as the arguments of its kernel. They all have lower `number`s."""

    op: str
    shape: Shape
    type: DType
    sources: Mapping[str, "Tensor"] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    constant: bool = False
    number: int = field(default_factory=lambda: next(_numbers))

    def __repr__(self) -> str:
        return f"<{self.options.get('name', self.op)}: {self.type} {list(self.shape)}>"

    @property
    def src(self) -> "Tensor":
        return next(iter(self.sources.values()))


def made(
    op: str, shape: Iterable[int], type: DType, sources: Mapping[str, Tensor | None], **options: Any
) -> Tensor:
    given = {name: source for name, source in sources.items() if source is not None}
    shape = tuple(shape)
    varies = ranges_in([*shape, *options.values()])
    constant = not varies and all(source.constant for source in given.values())
    return Tensor(op, shape, type, given, options, constant)


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    if prod(shape) != prod(x.shape):
        raise InputError(f"{x} cannot be reshaped to {list(shape)}")
    x = x.src if x.op == "reshape" else x
    return x if x.shape == shape else made("reshape", shape, x.type, {"src": x})


def ranked(x: Tensor, rank: int) -> Tensor:
    """With leading 1s, as NumPy broadcasts."""
    return reshaped(x, (1,) * (rank - len(x.shape)) + x.shape)


def promoted(*tensors: Tensor) -> DType:
    """As in PyTorch: floats win, then the widest, and two types of one width meet in f32."""
    types = {x.type for x in tensors if not x.type.is_integer} or {x.type for x in tensors}
    widest, *others = (type for type in types if type.bits == max(t.bits for t in types))
    return DType.F32 if others else widest


def regroups_rows(x: Tensor) -> bool:
    return x.op == "reshape" and x.src.shape[-1] == x.shape[-1] and x.src.op != "input"


def pointwise(op: str, x: Tensor, type: DType, **options: Any) -> Tensor:
    """An operation on x, moved next to what computes x, where it can be fused."""
    source = x.src if regroups_rows(x) else x
    return reshaped(made(op, source.shape, type, {"src": source}, **options), x.shape)


def stored_as(x: Tensor, type: DType) -> Tensor:
    """x with another type, to which it is rounded only if it leaves its kernel."""
    return x if x.type == type else pointwise("cast", x, type)


def ancestry(results: Iterable[Tensor]) -> list[Tensor]:
    """They and all that they are made from, each after its sources."""
    found, waiting = set(), list(results)
    while waiting:
        if (tensor := waiting.pop()) not in found:
            found.add(tensor)
            waiting += tensor.sources.values()
    return sorted(found, key=lambda tensor: tensor.number)
