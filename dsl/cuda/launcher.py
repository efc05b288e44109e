"""The C tables that tell launcher.h how to launch a program's grids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

from tilewright.dsl.cuda.grid import Grid, TensorMap
from tilewright.dsl.gpu.grid import SCRATCH, GlobalTensor
from tilewright.dsl.gpu.scalars import Scalar
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.places import PACKED, c_text
from tilewright.problems.problem import Problem
from tilewright.problems.sizes import Size, larger, typical
from tilewright.runtime.module import NARROW_LIMIT, ParallelRegion, Routine

_Field: TypeAlias = "int | str | tuple[_Field, ...] | _Array | Scalar"
_PARAMETER_BYTES, _POINTER_BYTES, _MAP_BYTES = 32764, 8, 128

_HEAD = r"""#include "launcher.h"

extern const char {prefix}_cubin[] __attribute__((visibility("hidden")));
__asm__(".pushsection .rodata\n.balign 64\n{prefix}_cubin: .incbin \"grids.cubin\"\n.popsection");
"""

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
class _Array:
    type: str
    items: Sequence[_Field]


def host_source(
    problem: Problem, routines: Mapping[str, Sequence[Grid]], sizes: Mapping[str, int], prefix: str
) -> tuple[str, dict[str, Routine]]:
    """`sizes` has the bytes of packed weights and of scratch memory.

    A routine takes device pointers, then host pointers to the problem's sizes, then `stream`, then
    `status`, where it leaves a CUresult. With sizes, each call fills in a table of its own.
    """
    nbytes = {name: spec.nbytes for name, spec in {**problem.inputs, **problem.outputs}.items()}
    nbytes |= sizes
    source, entries = _HEAD.format(prefix=prefix), {}
    for kind, grids in routines.items():
        written = list(problem.outputs) if kind == "run" else [PACKED]
        places = (p for grid in grids for p in (*grid.pointers, *(m.place for m in grid.maps)))
        used = {place.base for place in places} | {*written}
        names = [name for name in nbytes if name in used - {SCRATCH}]
        aligned = {name for grid in grids for name in grid.aligned}
        arguments = [(nbytes[name], name in aligned, name in written) for name in names]
        table = (
            f"{prefix}_cubin",
            len(names),
            len(grids),
            _Array("const Argument", arguments),
            _Array("Grid", [_grid(grid, [*names, SCRATCH]) for grid in grids]),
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


def _grid(grid: Grid, bases: Sequence[str]) -> tuple[_Field, ...]:
    most = (_PARAMETER_BYTES - _MAP_BYTES * len(grid.maps)) // _POINTER_BYTES - len(grid.scalars)
    if len(grid.pointers) > most:
        raise UnsupportedError(
            f"a CUDA kernel takes at most {most} arguments, and this needs {len(grid.pointers)}"
        )
    return (
        f'"{grid.name}"',
        *(grid.blocks * grid.wanted, grid.threads, grid.cluster, grid.shared_bytes),
        *(grid.persistent, grid.overlaps, len(grid.pointers), len(grid.maps)),
        _Array("const Address", [_address(place, bases) for place in grid.pointers]),
        _Array("const Map", [_map(map, bases) for map in grid.maps]),
        *((len(grid.scalars), _Array("const Scalar", list(grid.scalars))) if grid.scalars else ()),
    )


def _address(place: GlobalTensor, bases: Sequence[str]) -> tuple[int, int]:
    return bases.index(place.base), place.offset


def _map(map: TensorMap, bases: Sequence[str]) -> tuple[_Field, ...]:
    bits = map.place.spec.type.bits
    return (
        _address(map.place, bases),
        "CU_TENSOR_MAP_DATA_TYPE_" + ("TFLOAT32" if map.rounds else f"UINT{bits}"),
        "CU_TENSOR_MAP_SWIZZLE_" + (f"{map.swizzle}B" if map.swizzle else "NONE"),
        len(map.sizes),
        map.sizes,
        tuple(stride * bits // 8 for stride in map.strides),
        map.box,
        map.steps,
        *((True, *map.corners) if map.corners else ()),
    )


def _initializer(value: _Field, spell: Callable[[int], str]) -> str:
    if isinstance(value, _Array):
        items = tuple(value.items)
        return f"({value.type}[]){_initializer(items, spell)}" if items else "0"
    if isinstance(value, Scalar):
        return f"{{{spell(value.size)}, {value.form.upper()}}}"
    if isinstance(value, tuple):
        return "{" + ", ".join(_initializer(item, spell) for item in value) + "}"
    if isinstance(value, Size):
        return spell(value)
    return value if isinstance(value, str) else str(int(value))
