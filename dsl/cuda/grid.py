"""A launch on an NVIDIA GPU: its instructions, its clusters, and the tensor maps that it takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tvm import tirx
from tvm.tirx.script.builder import ir as builder

from tilewright.dsl.cuda import ptx
from tilewright.dsl.cuda.storage import PTX
from tilewright.dsl.expr import Expr, cast, type_of
from tilewright.dsl.gpu import grid
from tilewright.dsl.gpu.grid import GlobalTensor
from tilewright.dsl.gpu.statements import Registers, bind
from tilewright.problems.errors import InputError

WARP = 32
WARPGROUP = 128
"""The threads of the four warps that issue a wgmma together."""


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
class Grid(grid.Grid):
    """The `blocks` of `threads` of one launch, while the code of a thread is being written.

    `block`, `thread`, `warp` and `lane` are the thread's indices, and `evaluate` computes declared
    expressions in it. An address in shared memory is an integer that counts bytes. The blocks
    of a `cluster` can reach each other's shared memory.
    """

    warp_size, storage = WARP, PTX

    maps: dict[TensorMap, Expr] = field(default_factory=dict)

    def load(
        self, space: str, address: Expr, count: int = 1, type: str = "uint32", where: Expr = None
    ) -> Registers:
        words = Registers(count, type, None if where is None else 0)
        text = f"ld.{_vector(space, count)} {ptx.group(0, count)}, [%{count}]"
        if where is None:
            ptx.run(text, address, writes=list(words))
        else:
            text = f"{{.reg .pred p; setp.ne.s32 p, %{count + 1}, 0; @p {text};}}"
            ptx.run(text, address, cast(where, "int32"), updates=list(words))
        return words

    def store(self, space: str, address: Expr, words: Sequence[Expr]) -> None:
        count = len(words)
        ptx.run(f"st.{_vector(space, count)} [%0], {ptx.group(1, count)}", address, *words)

    def write_shared(self, address: Expr, source: Registers) -> None:
        ptx.run(f"st.shared.b{source.type[-2:]} [%0], %1", address, source[0])

    def read_shared(self, address: Expr, target: Registers) -> None:
        ptx.run(f"ld.shared.b{target.type[-2:]} %0, [%1]", address, writes=[target[0]])

    def sync(self) -> None:
        ptx.run("bar.sync 0")

    def sync_cluster(self, relaxed: bool = False) -> None:
        """Wait for all the threads of the cluster and, unless `relaxed`, see what they wrote."""
        ptx.run("barrier.cluster.arrive" + ".relaxed" * relaxed)
        ptx.run("barrier.cluster.wait")

    def in_block(self, address: Expr, rank: Expr) -> Expr:
        """The same address in another block of the cluster, for the space `shared::cluster`."""
        text = "mapa.shared::cluster.u32 %0, %1, %2"
        return ptx.value("int32", text, address, cast(rank, "int32"))

    def launched(self) -> Expr:
        return bind(ptx.value("int32", "mov.u32 %0, %%nctaid.x"))

    def shuffle(self, x: Expr, lane: Expr, xor: bool = True) -> Expr:
        result, where = Registers(1, type_of(x)), f"%2, {WARP - 1}, -1"
        name = f"shfl.sync.{'bfly' if xor else 'idx'}.b32"
        text = f"{name} %0, %1, {where}"
        if type_of(x).endswith("64"):
            halves = "".join(f"{name} {h}, {h}, {where}; " for h in "ab")
            text = f"{{.reg .b32 a, b; mov.b64 {{a, b}}, %1; {halves}mov.b64 %0, {{a, b}};}}"
        ptx.run(text, x, lane, writes=[result[0]])
        return result[0]

    def exp2(self, x: Expr) -> Expr:
        return ptx.value("float32", "ex2.approx.ftz.f32 %0, %1", x)

    def reciprocal(self, x: Expr) -> Expr:
        return ptx.value("float32", "rcp.approx.ftz.f32 %0, %1", x)

    def extreme(self, greatest: bool, a: Expr, b: Expr, keeps_nan: bool) -> Expr:
        type, (name, test) = type_of(a), ("max", "gt") if greatest else ("min", "lt")
        if type == "float32" and (keeps_nan or isinstance(a, tirx.FloatImm)):
            return ptx.value(type, f"{name}.NaN.f32 %0, %1, %2", a, b)
        size = type[-2:]
        text = f"setp.{test}.f{size} p, %1, %2; selp.f{size} %0, %1, %2, p;"
        if keeps_nan:
            either = "setp.nan.f64 p, %1, %2; selp.f64 %0, 0d7FF8000000000000, r, p;"
            text = f".reg .f64 r; {name}.f64 r, %1, %2; {either}"
        return ptx.value(type, f"{{.reg .pred p; {text}}}", a, b)

    def prefetch(self, address: Expr) -> None:
        ptx.run("prefetch.global.L2 [%0]", address)

    def admit_next(self) -> None:
        if self.overlaps:
            ptx.run("griddepcontrol.launch_dependents")

    def await_inputs(self) -> None:
        super().await_inputs()
        if self.overlaps:
            ptx.run("griddepcontrol.wait")

    def descriptor(self, map: TensorMap) -> Expr:
        """The address of a tensor map, which becomes a parameter of the launch."""
        if map not in self.maps:
            self.maps[map] = tirx.Var(f"{map.place.base}_map", builder.TensorMap().ty)
            self.aligned.add(map.place.base)
        return tirx.address_of(self.maps[map])

    def _quotient(self, x: Expr, multiplier: Expr, shift: Expr) -> Expr:
        text = "shr.s32 s, %1, 31; xor.b32 q, %1, s; shl.b32 q, q, 1; mul.hi.u32 q, q, %2;"
        text = f"{{.reg .b32 s, q; {text} shr.u32 q, q, %3; xor.b32 %0, q, s;}}"
        return ptx.value("int32", text, x, multiplier, shift)

    def _shared_start(self) -> Expr:
        memory = builder.alloc_buffer(0, "uint8", scope="shared.dyn", align=1024, layout=None)
        text = "{.reg .u64 a; cvta.to.shared.u64 a, %1; cvt.u32.u64 %0, a;}"
        return ptx.value("int32", text, tirx.address_of(memory[0]))

    def _prologue(self) -> list[Expr]:
        for map in self.maps:
            ptx.run("prefetch.tensormap [%0]", self.descriptor(map))
        return list(self.maps.values())


def _vector(space: str, count: int) -> str:
    if count not in (1, 2, 4) or space not in ("global", "shared", "shared::cluster"):
        raise InputError(
            f"an access is 1, 2 or 4 words of global or shared, not {count} of {space}"
        )
    return f"{space}.v{count}.b32" if count > 1 else f"{space}.b32"
