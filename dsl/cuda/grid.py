"""One launch: a TIRx function under construction, with the memory and tensor maps that it takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script.builder import ir as builder

from tilewright.dsl.cuda import ptx
from tilewright.dsl.cuda.ir import WARP, let
from tilewright.dsl.expr import Expr
from tilewright.problems.tensor import TensorSpec

SCRATCH = "scratch"
_KERNEL_LAUNCH = 2  # TVM's calling convention for a __global__ function


@dataclass(frozen=True)
class GlobalTensor:
    """A tensor in device memory, `offset` bytes into an argument, the packed weights or scratch."""

    base: str
    spec: TensorSpec
    offset: int = 0


@dataclass(frozen=True)
class TensorMap:
    """What TMA knows of a tensor. Dimensions go innermost first; `strides` leave the first out.

    With `corners`, the map is im2col: its box is channels by pixels, taken `steps` apart.
    One that `rounds` delivers float32 as tf32.
    """

    place: GlobalTensor
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    steps: tuple[int, ...] = (1, 1, 1, 1, 1)
    corners: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    rounds: bool = False


@dataclass(eq=False)
class Grid:
    """`blocks` of `threads`, of which `resident` must fit on a multiprocessor.

    A `persistent` grid is cut down to the clusters that fit at once. One that `overlaps` may start
    while the grid before it still runs, and must not touch its results before `await_inputs`.
    """

    name: str
    blocks: int
    threads: int
    cluster: int = 1
    resident: int = 1
    persistent: bool = False
    overlaps: bool = False
    shared_bytes: int = 0
    pointers: dict[GlobalTensor, Expr] = field(default_factory=dict)
    maps: dict[TensorMap, Expr] = field(default_factory=dict)
    aligned: set[str] = field(default_factory=set)
    function: Any = None

    @contextmanager
    def trace(self) -> Iterator["Grid"]:
        """Make the statements written within the body of `function`."""
        self._views: dict[tuple[GlobalTensor, str], Any] = {}
        with (
            IRBuilder() as module,
            builder.prim_func(),
            builder.launch_thread("blockIdx.x", self.blocks) as self.block,
            builder.launch_thread("threadIdx.x", self.threads) as self.thread,
        ):
            memory = builder.alloc_buffer(0, "uint8", scope="shared.dyn", align=1024, layout=None)
            to_shared = "{.reg .u64 a; cvta.to.shared.u64 a, %1; cvt.u32.u64 %0, a;}"
            self._shared = let(ptx.value("int32", to_shared, tirx.address_of(memory[0])))
            self.lane = let(self.thread % WARP)
            # Through a shuffle, the compiler knows that a warp agrees on it.
            self.warp = let(ptx.shuffle(self.thread // WARP, 0, "idx"))
            yield self
        views = [tirx.DeclBuffer(v, data=self.pointers[p]) for (p, _), v in self._views.items()]
        with IRBuilder() as prologue, builder.prim_func():
            for map in self.maps:
                ptx.run("prefetch.tensormap [%0]", self.descriptor(map))
        attributes = {
            "global_symbol": self.name,
            "calling_conv": _KERNEL_LAUNCH,
            "tirx.launch_bounds_min_blocks_per_sm": self.resident,
        }
        body = tirx.SeqStmt([*views, prologue.get().body, module.get().body])
        parameters = [*self.pointers.values(), *self.maps.values()]
        self.function = tirx.PrimFunc(parameters, body).with_attr(attributes)

    def view(self, place: GlobalTensor, type: str) -> Any:
        """A flat buffer over a tensor's memory."""
        if place not in self.pointers:
            self.pointers[place] = tirx.Var(place.base, builder.handle("uint8").ty)
        if (place, type) not in self._views:
            size = tirx.const(place.spec.nbytes, "int64")
            self._views[place, type] = tirx.decl_buffer(size, type, place.base, layout=None)
        return self._views[place, type]

    def address(self, place: GlobalTensor, offset: Expr, type: str = "uint8") -> Expr:
        """The address of element `offset`, of that type, for an access of several elements."""
        self.aligned.add(place.base)
        return tirx.address_of(self.view(place, type)[offset])

    def descriptor(self, map: TensorMap) -> Expr:
        if map not in self.maps:
            self.maps[map] = tirx.Var(f"{map.place.base}_map", builder.TensorMap().ty)
            self.aligned.add(map.place.base)
        return tirx.address_of(self.maps[map])

    def shared(self, size: int, alignment: int = 16) -> Expr:
        """The address of new shared memory."""
        start = -(-self.shared_bytes // alignment) * alignment
        self.shared_bytes = start + size
        return self._shared + start

    def admit_next(self) -> None:
        """Let the next grid of the stream set itself up, as far as there is room."""
        if self.overlaps:
            ptx.run("griddepcontrol.launch_dependents")

    def await_inputs(self) -> None:
        if self.overlaps:
            ptx.run("griddepcontrol.wait")
