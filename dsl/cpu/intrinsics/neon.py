"""Arm's dot products, and its instructions that multiply two rows by two columns.

Those take a register of two rows of A and one of two columns of B, each 8 bytes long, and add to a
register of 2 x 2 sums. Two side by side make a tile that is one vector wide. Its sums stay in that
order until they are stored.
"""

from collections.abc import Callable
from functools import cache

from tvm import tirx

from tilewright.dsl.cpu.intrinsics.operation import join, llvm_helper
from tilewright.dsl.cpu.intrinsics.tensor import TensorIntrinsic
from tilewright.dsl.cpu.intrinsics.tiles import tile_product, tile_store, tile_zero
from tilewright.dsl.cpu.intrinsics.vector import LOWERINGS, MultiplyAdd, mma_lowering
from tilewright.dsl.cpu.intrinsics.words import element_type
from tilewright.dsl.cpu.memory import Buffer
from tilewright.dsl.expr import Expr, Stmt, index, sequence, vector_type
from tilewright.targets.instructions import Mma


def _assembly(name: str, sums: str, b: str, text: str) -> MultiplyAdd:
    """Left to itself, LLVM would hoist a whole step's loads and spill sums to make room for them.
    It keeps assembly in order."""
    vector = f"<4 x {'float' if sums == 'float32' else 'i32'}>"
    parameters = f"{vector} %c, <4 x i32> %a, {b} %b"
    source = f"""
define linkonce_odr {vector} @{name}({parameters}) alwaysinline {{
  %sum = call {vector} asm sideeffect "{text}", "=w,0,w,w"({parameters}) memory(none)
  ret {vector} %sum
}}"""
    return llvm_helper(name, f"{sums}x4", source)


def _lowering(name: str, sums: str, vector: str, element: str = "") -> MultiplyAdd:
    """A dot product takes a broadcast A as one `element` of a register, which costs only a load."""
    start = f"{name} $0.4s, $2.{vector}, $3"
    whole = _assembly(name, sums, "<4 x i32>", f"{start}.{vector}")
    indexed = _assembly(f"{name}_by_element", sums, "i32", f"{start}.{element}[0]")

    def lowering(acc: Expr, a: Expr, b: Expr) -> Expr:
        return indexed(acc, b, a.value) if isinstance(a, tirx.Broadcast) else whole(acc, a, b)

    return mma_lowering(name)(lowering)


_lowering("sdot", "int32", "16b", "4b")
_lowering("bfdot", "float32", "8h", "2h")
_lowering("smmla", "int32", "16b")
_lowering("usmmla", "int32", "16b")
_lowering("bfmmla", "float32", "8h")


def _run(row: int, count: int) -> list[Expr]:
    return [index(row), tirx.Ramp(index(0), index(1), count)]


def _by_halves(sums: Buffer, value: Callable[[int], Expr]) -> Stmt:
    return sequence(*(tirx.BufferStore(sums, value(i), _run(i, 4)) for i in (0, 1)))


@cache
def block_mma(mma: Mma) -> TensorIntrinsic:
    """The two columns of each half of the tile are neighbours in B, each with its two K groups."""
    type = element_type(mma.accumulator)

    def load(source: Buffer, row: int, count: int) -> Expr:
        return tirx.BufferLoad(source, _run(row, count))

    def zero(sums: Buffer) -> Stmt:
        return _by_halves(sums, lambda _: tirx.Broadcast(tirx.const(0, type), 4))

    def multiply(sums: Buffer, left: Buffer, right: Buffer) -> Stmt:
        apart = join([load(left, row, mma.k) for row in (0, 1)])
        rows = tirx.if_then_else(left.strides[0] == mma.k, load(left, 0, 2 * mma.k), apart)
        words = tirx.reinterpret(vector_type("int32", 4), rows)
        add = LOWERINGS[mma.name]
        return _by_halves(sums, lambda i: add(load(sums, i, 4), words, load(right, 2 * i, 4)))

    def store(memory: Buffer, sums: Buffer) -> Stmt:
        halves = [load(sums, i, 4) for i in (0, 1)]
        return _by_halves(memory, lambda i: tirx.Shuffle(halves, [2 * i + j for j in (0, 1, 4, 5)]))

    start, end = tile_zero(mma.name, mma, zero), tile_store(mma.name, mma, store)
    return tile_product(mma.name, mma, multiply, start, end)
