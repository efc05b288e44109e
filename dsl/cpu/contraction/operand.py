"""One factor of a contraction, in the form that an MMA instruction takes it."""

from collections.abc import Mapping
from dataclasses import dataclass

from tvm import tirx

from tilewright.dsl.cpu.codecs import carrier, encode
from tilewright.dsl.cpu.dims import UNBOUNDED, Dim
from tilewright.dsl.cpu.intrinsics.words import element_type
from tilewright.dsl.cpu.memory import Memory, buffer
from tilewright.dsl.expr import (
    Expr,
    Load,
    Var,
    as_read,
    broadcast,
    cast,
    constant_of,
    expect,
    guarded,
    index,
    shape_of,
    simplify,
    stride_of,
    substitute,
    variable,
)
from tilewright.dsl.expr.declaration import placeholders
from tilewright.dsl.patterns.contraction import Factor
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import UnsupportedError
from tilewright.targets.instructions import HALF_TYPES, OperandType


@dataclass(frozen=True)
class Operand:
    """A factor at the position `at`, as values of the instruction's `type`.

    Integers whose sign does not suit that type are shifted, and their zero point with them.
    """

    memory: Memory
    factor: Factor
    at: Mapping[Var, Expr]
    type: OperandType

    def __post_init__(self) -> None:
        narrow = self.type.bits < 32
        if (narrow and self.factor.type is None) or (
            self.type.kind != "float" and not self.factor.is_integer
        ):
            raise UnsupportedError(
                f"a factor computed as {self.factor.quantized.ty} cannot be multiplied as"
                f" {element_type(self.type)}; declare it over f32 arguments"
            )

    @property
    def shift(self) -> int:
        """What is added to each stored integer to bring it into the instruction's range."""
        type = self.factor.type
        if type is None or self.type.bits != 8:
            return 0
        if type is DType.S4:  # unsigned nibbles unpack with one mask
            return 8
        return {(DType.S8, "uint"): 128, (DType.U8, "int"): -128}.get((type, self.type.kind), 0)

    @property
    def zero(self) -> Expr | None:
        """The zero point of the shifted values, or None if there is none."""
        if self.factor.zero is None:
            return tirx.const(self.shift, "int32") if self.shift else None
        return self._here(self.factor.zero) + self.shift

    @property
    def scale(self) -> Expr | None:
        """The scale at this position, or None if there is none."""
        return None if self.factor.scale is None else self._here(self.factor.scale)

    @property
    def inside(self) -> Expr | None:
        """Whether this position is not padding, or None if none is."""
        return None if self.factor.inside is None else self._here(self.factor.inside)

    @property
    def is_stored(self) -> bool:
        """Whether memory holds the very values that the instruction takes."""
        type = self.factor.type
        return type is not None and type.bits == self.type.bits and self._has_kind(type)

    def element(self) -> Expr:
        """The load of the element, as it is stored."""
        found = as_read(self._here(self.factor.quantized))
        assert found is not None, "only an argument's own elements are stored"
        return self.memory.bits(found[0].name, found[1])

    def load(self) -> Load:
        """The same, for a type of whole bytes."""
        return expect(self.element(), Load)

    def value(self) -> Expr:
        """The element, in that type; 0 where it is padding, even if another value means zero."""
        value = (
            self.element()
            if self.is_stored
            else self._encode(self._here(self.factor.quantized), self.shift)
        )
        return guarded(self.inside, value)

    def lies_along(self, dim: Dim) -> bool:
        """Whether the next element along a dimension is the next in memory."""
        return self.stride(dim) == 1

    def lies_in_runs(self, dim: Dim, run: int) -> bool:
        """Whether each aligned `run` of elements along a dimension lies side by side in memory."""
        if self.factor.type is None or self.factor.type.bits < 8 or run == 1:
            return False
        offset, start = self.load().indices[0], variable("run") * run
        first, last = (substitute(offset, {dim.index: start + at}) for at in (0, run - 1))
        return constant_of(simplify(last - first)) == run - 1

    def stride(self, dim: Dim) -> int:
        """How far on in memory the next element along a dimension is, or 0 if that varies."""
        if self.factor.type is None or self.factor.type.bits < 8 or dim.size == 1:
            return 0
        return stride_of(self.load().indices[0], dim.index) or 0

    def as_matrix(self, rows: Dim, row: Expr) -> Load:
        """The element at another `row`, from a view of its memory whose rows are evenly spaced."""
        element = self.load()
        (offset,), strides = element.indices, [index(self.stride(rows)), index(1)]
        shape, type = [index(UNBOUNDED)] * 2, str(element.source.dtype)
        view = tirx.decl_buffer(shape, type, "matrix", strides=strides, layout=None)
        self.memory.places[view] = self.memory.places[element.source]
        return tirx.BufferLoad(view, [row, simplify(substitute(offset, {rows.index: index(0)}))])

    def k_group(self, k: Dim, further: Expr, k_pack: int) -> Expr:
        """The packed K group that lies so many of them further on in memory, in one load."""
        if k_pack == 1:
            return substitute(self.value(), {k.index: k.index + further})
        element, groups = self.load(), buffer([UNBOUNDED], "int32", "k_groups")
        self.memory.places[groups] = self.memory.places[element.source]
        group = groups[element.indices[0] // k_pack + further]
        shifts = int.from_bytes(bytes([self.shift % 256]) * k_pack, signed=True)
        return group ^ tirx.const(shifts, "int32") if shifts else group

    def given_sums(self, group: int) -> tuple[int, Expr] | None:
        """The length and sum of this run of values, if the caller gives runs that fit `group`."""
        found = as_read(self._here(self.factor.quantized))
        name = f"{found[0].name}_precomputed_reductions" if found else ""
        if found is None or name not in self.memory.specs:
            return None
        shape, sums = shape_of(found[0]), placeholders(self.memory.problem)[name]
        run = shape[-1] // shape_of(sums)[-1]
        if group % run or shape_of(sums)[:-1] != shape[:-1]:
            return None
        return run, broadcast(sums, shape, found[1]) + self.shift * run

    def _encode(self, value: Expr, shift: int) -> Expr:
        if self.type in HALF_TYPES:
            return encode(HALF_TYPES[self.type], value)
        return cast(value + shift, element_type(self.type))

    def _has_kind(self, type: DType) -> bool:
        half = HALF_TYPES.get(self.type)
        return type is half if half else carrier(type) == element_type(self.type)

    def _here(self, value: Expr) -> Expr:
        return substitute(value, self.at)
