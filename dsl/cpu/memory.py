"""The memory that a kernel is given: its arguments, packed constants and shared scratch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import TypeAlias

from tvm import DataType, te, tirx

from tilewright.dsl.cpu.codecs import carrier, decode, encode
from tilewright.dsl.cpu.dims import UNBOUNDED
from tilewright.dsl.expr import (
    INDEX,
    Expr,
    Index,
    Store,
    Tensor,
    Tree,
    as_read,
    cast,
    extent_of,
    index,
    map_reads,
    simplify,
)
from tilewright.dsl.expr.declaration import value_type
from tilewright.dsl.expr.indices import recombined
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.places import PACKED, PER_THREAD, SHARED
from tilewright.problems.problem import Problem
from tilewright.problems.tensor import Layout, TensorSpec

Buffer: TypeAlias = tirx.Buffer

LINE = 64
"""The bytes in a cache line."""
_EXACT_TYPES = {"float32": DType.F32, "float64": DType.F64, "int32": DType.S32, INDEX: DType.S64}


def buffer(shape: Sequence[int], type: str, name: str, scope: str = "global") -> Buffer:
    return tirx.decl_buffer([index(size) for size in shape], type, name, scope=scope, layout=None)


def size_of(held: Buffer) -> int:
    """Bytes, in whole cache lines."""
    size = prod(map(extent_of, held.shape)) * int(DataType(str(held.dtype)).itemsize)
    return -(-size // LINE) * LINE


@dataclass(frozen=True)
class Place:
    """An offset in bytes from an argument, or from scratch memory."""

    base: str
    offset: int = 0


class Memory:
    """Turns reads of logical elements into loads, by each argument's layout and type."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.specs: dict[str, TensorSpec] = {**problem.inputs, **problem.outputs}
        self.places: dict[Buffer, Place] = {}
        self.used = {PACKED: 0, SHARED: 0, PER_THREAD: 0}
        self._arguments: dict[str, Buffer] = {}

    def argument(self, name: str) -> Buffer:
        """All of an argument's storage, flat."""
        if name not in self._arguments:
            self._arguments[name] = buffer([UNBOUNDED], carrier(self.specs[name].type), name)
            self.places[self._arguments[name]] = Place(name)
        return self._arguments[name]

    def allocate(
        self,
        name: str,
        shape: Sequence[int],
        type: DType | str = DType.F32,
        scope: str = SHARED,
        layout: Layout | None = None,
    ) -> Tensor:
        """A tensor that outlives a parallel region. Read it as an argument, and `store` by name.

        `type` is an element type, such as "bf16", or an expression's, such as "float32". In the
        scope `SHARED` there is one for each call, in `PER_THREAD` one for each thread, and in
        `PACKED` one that is written when constants are bound. Its elements start undefined.
        """
        if name in self.specs:
            raise UnsupportedError(f"{name} already names a tensor; allocate under another name")
        if scope not in self.used:
            raise UnsupportedError(f"the scope is SHARED, PER_THREAD or PACKED, not {scope!r}")
        is_index = type == INDEX
        shape, type = tuple(shape), _EXACT_TYPES.get(type) or DType(type)
        spec = self.specs[name] = TensorSpec(shape, type, layout or Layout.dense(shape))
        self._arguments[name] = self.reserve(name, [spec.span], carrier(type), scope)
        return te.placeholder(
            [index(size) for size in shape], INDEX if is_index else value_type(type), name
        )

    def reserve(self, name: str, shape: Sequence[int], type: str, base: str = SHARED) -> Buffer:
        """A raw buffer that outlives a parallel region, in one of the scopes of `allocate`."""
        reserved = buffer(shape, type, name)
        self.places[reserved] = Place(base, self.used[base])
        self.used[base] += size_of(reserved)
        return reserved

    def view(self, name: str, spec: TensorSpec) -> str:
        """Another name for an argument's storage, under another spec with the same carrier."""
        alias = f"{name} as {spec.type}"
        self.specs[alias], self._arguments[alias] = spec, self.argument(name)
        return alias

    def unpacked(self, name: str) -> Buffer:
        """Where a 4-bit output waits, an element a byte, since threads cannot share bytes."""
        if (waiting := f"{name}_unpacked") not in self._arguments:
            self._arguments[waiting] = self.reserve(waiting, [self.specs[name].span], "uint8")
        return self._arguments[waiting]

    def offset(self, name: str, at: Sequence[Index]) -> Expr:
        """How many elements from a tensor's start its layout puts the element `at`."""
        offset = index(self.specs[name].layout.offset(at))
        return simplify(recombined(offset) if self.problem.ranges else offset)

    def bits(self, name: str, at: Sequence[Expr]) -> Expr:
        """An element as it is stored."""
        offset = self.offset(name, at)
        if self.specs[name].type.bits == 4:
            return (self.argument(name)[offset // 2] >> cast(offset % 2 * 4, "uint8")) & 15
        return self.argument(name)[offset]

    def resolve(self, node: Tree) -> Tree:
        """Replace every read of an argument by the load and decoding that it stands for."""

        def load(tensor: Tensor, at: list[Expr]) -> Expr:
            bits = self.bits(tensor.name, at)
            return bits if tensor.dtype == INDEX else decode(self.specs[tensor.name].type, bits)

        return map_reads(node, load)

    def store(self, name: str, at: Sequence[Index], value: Expr) -> Store:
        """The statement that writes an element of an output or of an allocated tensor.

        Give it to `loops.output`. The value is rounded to the tensor's type, but a mere copy keeps
        every bit.
        """
        type, copied = self.specs[name].type, as_read(value)
        source = self.specs.get(copied[0].name) if copied else None
        is_copy = copied and source and source.type is type
        bits = self.bits(copied[0].name, copied[1]) if copied and is_copy else encode(type, value)
        target = self.unpacked(name) if type.bits == 4 else self.argument(name)
        return tirx.BufferStore(target, bits, [self.offset(name, at)])


class PartMemory(Memory):
    """That of a part of a kernel, which has its own `names` for the arguments of the whole."""

    def __init__(self, problem: Problem, whole: Memory, names: Mapping[str, str]) -> None:
        super().__init__(problem)
        self.places, self.used = whole.places, whole.used
        self._whole, self._names = whole, names

    def argument(self, name: str) -> Buffer:
        return self._whole.argument(self._names[name])
