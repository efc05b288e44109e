"""The C tables that tell launcher.h how to launch a program's grids."""

from collections.abc import Sequence

from tilewright.dsl.cuda.grid import Grid, TensorMap
from tilewright.dsl.gpu.grid import GlobalTensor
from tilewright.dsl.gpu.launcher import Array, Field, Tables, address
from tilewright.problems.errors import UnsupportedError

_PARAMETER_BYTES, _POINTER_BYTES, _MAP_BYTES = 32764, 8, 128

_HEAD = r"""#include "launcher.h"

extern const char {prefix}_cubin[] __attribute__((visibility("hidden")));
__asm__(".pushsection .rodata\n.balign 64\n{prefix}_cubin: .incbin \"grids.cubin\"\n.popsection");
"""


class CudaTables(Tables[Grid]):
    def head(self, prefix: str) -> str:
        return _HEAD.format(prefix=prefix)

    def image(self, prefix: str, grids: Sequence[Grid]) -> Field:
        return f"{prefix}_cubin"

    def places(self, grid: Grid) -> list[GlobalTensor]:
        return [*grid.pointers, *(map.place for map in grid.maps)]

    def grid(self, grid: Grid, bases: Sequence[str]) -> tuple[Field, ...]:
        most = (_PARAMETER_BYTES - _MAP_BYTES * len(grid.maps)) // _POINTER_BYTES - len(
            grid.scalars
        )
        if len(grid.pointers) > most:
            raise UnsupportedError(
                f"a CUDA kernel takes at most {most} arguments, and this needs {len(grid.pointers)}"
            )
        return (
            f'"{grid.name}"',
            *(grid.blocks * grid.wanted, grid.threads, grid.cluster, grid.shared_bytes),
            *(grid.persistent, grid.overlaps, len(grid.pointers), len(grid.maps)),
            Array("const Address", [address(place, bases) for place in grid.pointers]),
            Array("const Map", [_map(map, bases) for map in grid.maps]),
            *(
                (len(grid.scalars), Array("const Scalar", list(grid.scalars)))
                if grid.scalars
                else ()
            ),
        )


def _map(map: TensorMap, bases: Sequence[str]) -> tuple[Field, ...]:
    bits = map.place.spec.type.bits
    return (
        address(map.place, bases),
        "CU_TENSOR_MAP_DATA_TYPE_" + ("TFLOAT32" if map.rounds else f"UINT{bits}"),
        "CU_TENSOR_MAP_SWIZZLE_" + (f"{map.swizzle}B" if map.swizzle else "NONE"),
        len(map.sizes),
        map.sizes,
        tuple(stride * bits // 8 for stride in map.strides),
        map.box,
        map.steps,
        *((True, *map.corners) if map.corners else ()),
    )


host_source = CudaTables().source
