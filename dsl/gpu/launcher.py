"""A program's launches as the C tables that its back end's launcher.h reads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Generic, TypeAlias

from tilewright.dsl.gpu.builder import G
from tilewright.dsl.gpu.grid import SCRATCH, GlobalTensor
from tilewright.dsl.gpu.scalars import Scalar
from tilewright.problems.places import PACKED, c_text
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import Size, larger, typical
from tilewright.runtime.module import NARROW_LIMIT, ParallelRegion, Routine

Field: TypeAlias = "int | str | tuple[Field, ...] | Array | Scalar"

_ENTRY = """
static Routine {name} = {table};

void {symbol}(void* const* arguments, void* shared, void* own, int64_t part, int64_t parts) {{
    if (part == 0) *(int32_t*)arguments[{status}] = run(&{name}, arguments);
}}
"""

_SIZED_ENTRY = """
static Routine {name} = {table};

void {symbol}(void* const* arguments, void* shared, void* own, int64_t part, int64_t parts) {{
    if (part) return;
{sizes}    Routine call = {sized};
    *(int32_t*)arguments[{status}] =
        {extent} < {limit} ? run_as(&{name}, &call, arguments, arguments[{status} - 1]) : TOO_LARGE;
}}
"""


@dataclass(frozen=True)
class Array:
    type: str
    items: Sequence[Field]


class Tables(ABC, Generic[G]):
    @abstractmethod
    def head(self, prefix: str) -> str:
        """The C before the tables."""

    @abstractmethod
    def image(self, prefix: str, grids: Sequence[G]) -> Field:
        """The code of a routine's grids, as the driver takes it."""

    @abstractmethod
    def grid(self, grid: G, bases: Sequence[str]) -> Field:
        """One launch. `bases` names the memory that an `address` may be in."""

    def places(self, grid: G) -> list[GlobalTensor]:
        return list(grid.pointers)

    def source(
        self,
        problem: Problem,
        routines: Mapping[str, Sequence[G]],
        sizes: Mapping[str, int],
        prefix: str,
    ) -> tuple[str, dict[str, Routine]]:
        """`sizes` has the bytes of packed weights and of scratch memory.

        A routine takes device pointers, then host pointers to the problem's sizes, then `stream`,
        then `status`, where it leaves the driver's. With sizes, each call fills in its own table.
        """
        nbytes = {name: spec.nbytes for name, spec in {**problem.inputs, **problem.outputs}.items()}
        nbytes |= sizes
        source, entries = self.head(prefix), {}
        for kind, grids in routines.items():
            written = list(problem.outputs) if kind == "run" else [PACKED]
            places = (p for grid in grids for p in self.places(grid))
            used = {place.base for place in places} | {*written}
            names = [name for name in nbytes if name in used - {SCRATCH}]
            aligned = {name for grid in grids for name in grid.aligned}
            arguments = [(nbytes[name], name in aligned, name in written) for name in names]
            table = (
                self.image(prefix, grids),
                len(names),
                len(grids),
                Array("const Argument", arguments),
                Array("Grid", [self.grid(grid, [*names, SCRATCH]) for grid in grids]),
                sizes[SCRATCH] if SCRATCH in used else 0,
            )
            symbol, ranges = f"{prefix}_{kind}", list(problem.ranges) if kind == "run" else []
            extent = reduce(larger, dict.fromkeys(grid.narrow_extent for grid in grids), 0)
            source += (_SIZED_ENTRY if ranges else _ENTRY).format(
                name=f"{kind}_routine",
                table=_initializer(table, lambda size: str(typical(size))),
                symbol=symbol,
                status=len(names) + len(ranges) + 1,
                sizes="".join(
                    f"    const int64_t SIZE_{name} = *(int64_t*)arguments[{slot}];\n"
                    for slot, name in enumerate(ranges, len(names))
                ),
                sized=_initializer(table, c_text),
                extent=c_text(extent),
                limit=NARROW_LIMIT,
            )
            entries[kind] = Routine(
                (*names, *ranges, "stream", "status"),
                (ParallelRegion(symbol, 1),),
                narrow_extent=extent if ranges else 0,
            )
        return source, entries


def address(place: GlobalTensor, bases: Sequence[str]) -> tuple[int, int]:
    return bases.index(place.base), place.offset


def _initializer(value: Field, spell: Callable[[int], str]) -> str:
    if isinstance(value, Array):
        items = tuple(value.items)
        return f"({value.type}[]){_initializer(items, spell)}" if items else "0"
    if isinstance(value, Scalar):
        return f"{{{spell(value.size)}, {value.form.upper()}}}"
    if isinstance(value, tuple):
        return "{" + ", ".join(_initializer(item, spell) for item in value) + "}"
    if isinstance(value, Size):
        return spell(value)
    return value if isinstance(value, str) else str(int(value))
